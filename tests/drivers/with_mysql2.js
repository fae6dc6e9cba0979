// mysql2 with its defaults: text and prepared statements on a pool of clients, and a change of user.

const assert = require("node:assert");
const { setTimeout } = require("node:timers/promises");
const { createPool } = require("mysql2/promise");

async function work(pool, worker) {
  const client = await pool.getConnection();
  await client.beginTransaction();
  const [{ insertId }] = await client.execute("INSERT INTO items (worker) VALUES (?)", [worker]);
  await client.commit();
  await assert.rejects(client.execute("INSERT INTO items (id) VALUES (?)", [insertId]), { code: "ER_DUP_ENTRY" });
  const [rows] = await client.query("SELECT worker FROM items WHERE id = LAST_INSERT_ID()");
  assert.equal(rows[0].worker, worker);
  const [{ affectedRows }] = await client.query("UPDATE items SET worker = worker WHERE id = ?", [insertId]);
  assert.equal(affectedRows, 1);
  if (worker === 0) await client.changeUser({});
  client.release();
}

async function main(url) {
  const pool = createPool(url);
  const value = async (sql) => Object.values((await pool.query(sql))[0][0])[0];
  await pool.query("CREATE TABLE items (id INT AUTO_INCREMENT PRIMARY KEY, worker INT)");
  const first = await value("SELECT CURRENT_USER()");
  let turn = 0;
  for (let turnsAfter = 0; turnsAfter < 10; turn++) {
    assert(turn < 2000, "no rotation came");
    await Promise.all([0, 1, 2, 3, 4, 5].map((worker) => work(pool, worker)));
    turnsAfter += (await value("SELECT CURRENT_USER()")) !== first;
    await setTimeout(20);
  }
  assert.equal(await value("SELECT COUNT(*) FROM items"), 6 * turn);
  await pool.end();
}

main(process.argv[2]);
