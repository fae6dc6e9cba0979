// node-postgres with its defaults: named and unnamed statements on a pool of clients.

const assert = require("node:assert");
const { setTimeout } = require("node:timers/promises");
const { Pool } = require("pg");

async function work(pool, worker, turn) {
  const client = await pool.connect();
  await client.query("SELECT set_config('app.worker', $1, false)", [worker]);
  await client.query("BEGIN");
  await client.query({ name: "insert", text: "INSERT INTO node_items VALUES ($1)", values: [turn] });
  await client.query("COMMIT");
  await assert.rejects(client.query({ name: "divide", text: "SELECT 1 / $1::int", values: [0] }), { code: "22012" });
  const { rows } = await client.query({ name: "worker", text: "SELECT current_setting('app.worker')::int AS worker" });
  assert.equal(rows[0].worker, worker);
  client.release();
}

async function main(connectionString) {
  const pool = new Pool({ connectionString });
  const value = async (sql) => Object.values((await pool.query(sql)).rows[0])[0];
  await pool.query("CREATE TABLE node_items (n int)");
  const first = await value("SELECT session_user");
  let turn = 0;
  for (let turnsAfter = 0; turnsAfter < 10; turn++) {
    assert(turn < 2000, "no rotation came");
    await Promise.all([0, 1, 2, 3, 4, 5].map((worker) => work(pool, worker, turn)));
    turnsAfter += (await value("SELECT session_user")) !== first;
    await setTimeout(20);
  }
  assert.equal(await value("SELECT count(*) FROM node_items"), 6 * turn);
  await pool.end();
}

main(process.argv[2]);
