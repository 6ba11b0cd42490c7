const assert = require("node:assert/strict");
const { setTimeout: sleep } = require("node:timers/promises");
const { createClient, WatchError } = require("redis");

const url = `redis://127.0.0.1:${process.argv[2]}/4`;

async function work(RESP) {
  const client = await createClient({ url, RESP, name: "suite" }).connect();
  const other = await client.duplicate().connect();
  await client.flushAll();

  assert.equal(await client.set("k", "v", { condition: "NX", expiration: { type: "EX", value: 1000 } }), "OK");
  await client.hSet("h", { a: 1 });
  assert.deepEqual({ ...(await client.hGetAll("h")) }, { a: "1" });
  await client.zAdd("z", [{ score: 1.5, value: "a" }]);
  assert.deepEqual(await client.zRangeWithScores("z", 0, -1), [{ score: 1.5, value: "a" }]);
  const id = await client.xAdd("stream", "*", { n: "1" });
  assert.equal((await client.xRange("stream", "-", "+"))[0].id, id);
  assert.equal(await client.eval("return redis.call('GET', KEYS[1])", { keys: ["none"] }), null);
  assert.equal((await client.clientInfo()).name, "suite");

  assert.deepEqual(await client.multi().incr("n").get("n").exec(), [1, "1"]);
  await client.watch("n");
  await other.incr("n");
  await assert.rejects(client.multi().incr("n").exec(), WatchError);

  const keys = new Set();
  for await (const page of client.scanIterator({ COUNT: 2 })) page.forEach((key) => keys.add(key));
  assert.deepEqual([...keys].sort(), ["h", "k", "n", "stream", "z"]);

  assert.equal(await client.json.set("doc", "$", { name: "é", visits: 1, tags: ["a"], on: true }), "OK");
  await client.json.mSet([{ key: "doc", path: "$.more", value: { a: null } }]);
  await client.json.merge("doc", "$", { more: null });
  await client.json.numIncrBy("doc", "$.visits", 2);
  assert.deepEqual(await client.json.arrAppend("doc", "$.tags", "b", "c"), [3]);
  assert.deepEqual(await client.json.arrPop("doc", { path: "$.tags" }), ["c"]);
  assert.deepEqual(await client.json.toggle("doc", "$.on"), [0]);
  assert.deepEqual(await client.json.type("doc", { path: "$.name" }), ["string"]);
  assert.deepEqual(await client.json.mGet(["doc", "none"], "$.visits"), [[3], null]);
  assert.deepEqual(await client.json.get("doc"), { name: "é", visits: 3, tags: ["a", "b"], on: false });

  const { promise: message, resolve } = Promise.withResolvers();
  await other.subscribe("news", resolve);
  await client.publish("news", "hello");
  assert.equal(await message, "hello");
  await Promise.all([client.close(), other.close()]);
}

async function localCache() {
  const cached = await createClient({ url, RESP: 3, clientSideCache: {} }).connect();
  const writer = await createClient({ url }).connect();
  await writer.set("tracked", "old");
  assert.deepEqual([await cached.get("tracked"), await cached.get("tracked")], ["old", "old"]);
  assert.equal(cached.clientSideCache.stats().hitCount, 1);
  await writer.set("tracked", "new");
  while ((await cached.get("tracked")) !== "new") await sleep(10);
  await Promise.all([cached.close(), writer.close()]);
}

work(2).then(() => work(3)).then(localCache).then(() => console.log("finished"));
