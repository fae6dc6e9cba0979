// pgjdbc with its defaults: server-side preparing from the fifth use, batches, fetch sizes and savepoints.

import java.sql.*;

public class WithJdbc {
    static String value(Connection connection, String sql) throws SQLException {
        try (var statement = connection.prepareStatement(sql); var rows = statement.executeQuery()) {
            rows.next();
            return rows.getString(1);
        }
    }

    static void expect(Object found, Object wanted) {
        if (!found.equals(wanted)) throw new AssertionError(found + " is not " + wanted);
    }

    public static void main(String[] arguments) throws Exception {
        var url = "jdbc:postgresql://" + arguments[0].split("@")[1] + "?user=app";
        try (var one = DriverManager.getConnection(url); var two = DriverManager.getConnection(url)) {
            one.createStatement().execute("CREATE TABLE jdbc_items (id serial, n int)");
            one.setTransactionIsolation(Connection.TRANSACTION_SERIALIZABLE);
            one.setClientInfo("ApplicationName", "one");
            one.setAutoCommit(false);
            var first = value(two, "SELECT session_user");
            for (int turn = 0, turnsAfter = 0; turnsAfter < 10; turn++) {
                if (turn > 2000) throw new AssertionError("no rotation came");
                try (var insert = one.prepareStatement("INSERT INTO jdbc_items (n) VALUES (?)", new String[] {"id"})) {
                    for (int row = 0; row < 5; row++) {
                        insert.setInt(1, turn);
                        insert.addBatch();
                    }
                    insert.executeBatch();
                }
                var savepoint = one.setSavepoint();
                one.createStatement().execute("DELETE FROM jdbc_items");
                one.rollback(savepoint);
                int count = 0;
                try (var select = one.prepareStatement("SELECT n FROM jdbc_items WHERE n = ?")) {
                    select.setInt(1, turn);
                    select.setFetchSize(2);
                    for (var rows = select.executeQuery(); rows.next(); ) count++;
                }
                expect(count, 5);
                expect(value(one, "SHOW transaction_isolation") + value(one, "SHOW application_name"), "serializableone");
                one.commit();
                expect(value(two, "SHOW transaction_isolation"), "read committed");
                if (!value(two, "SELECT session_user").equals(first)) turnsAfter++;
                Thread.sleep(20);
            }
        }
    }
}
