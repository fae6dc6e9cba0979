// MariaDB's JDBC driver, with its defaults and with server-side statements: batches, keys, isolation and a timeout.

import java.net.URI;
import java.sql.*;

public class WithMariadbJdbc {
    static String value(Connection connection, String sql) throws SQLException {
        try (PreparedStatement statement = connection.prepareStatement(sql); ResultSet rows = statement.executeQuery()) {
            rows.next();
            return rows.getString(1);
        }
    }

    static void check(boolean condition, String what) {
        if (!condition) throw new AssertionError(what);
    }

    public static void main(String[] arguments) throws Exception {
        URI place = new URI(arguments[0]);
        String url = "jdbc:mariadb://127.0.0.1:" + place.getPort() + "/orders";
        String[] login = place.getUserInfo().split(":");
        try (Connection plain = DriverManager.getConnection(url, login[0], login[1]);
                Connection prepared = DriverManager.getConnection(url + "?useServerPrepStmts=true", login[0], login[1])) {
            plain.createStatement().execute("CREATE TABLE items (id INT AUTO_INCREMENT PRIMARY KEY, n INT)");
            plain.setTransactionIsolation(Connection.TRANSACTION_READ_COMMITTED);
            String first = value(plain, "SELECT CURRENT_USER()");
            int turn = 0;
            for (int turnsAfter = 0; turnsAfter < 10; turn++) {
                check(turn < 2000, "no rotation came");
                for (Connection connection : new Connection[] {plain, prepared}) {
                    connection.setAutoCommit(false);
                    try (PreparedStatement insert = connection.prepareStatement("INSERT INTO items (n) VALUES (?)")) {
                        for (int n = 0; n < 3; n++) {
                            insert.setInt(1, n);
                            insert.addBatch();
                        }
                        insert.executeBatch();
                    }
                    connection.commit();
                    connection.setAutoCommit(true);
                    check(connection.isValid(10), "the connection is not valid");
                }
                if (!value(prepared, "SELECT CURRENT_USER()").equals(first)) turnsAfter++;
                Thread.sleep(20);
            }
            check(value(plain, "SELECT COUNT(*) FROM items").equals("" + 6 * turn), "rows are missing");
            try (Statement slow = plain.createStatement()) {
                slow.setQueryTimeout(1);
                slow.executeQuery("SELECT n FROM items WHERE SLEEP(100)");
                check(false, "the query did not time out");
            } catch (SQLException expected) {
                check(value(plain, "SELECT 1").equals("1"), "the connection did not outlive its timeout");
            }
        }
    }
}
