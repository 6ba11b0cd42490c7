const assert = require("node:assert/strict");
const { once } = require("node:events");
const Redis = require("ioredis");

async function work(protocol) {
  const redis = new Redis({ host: "127.0.0.1", port: Number(process.argv[2]), db: 2, protocol, enableAutoPipelining: true });
  await redis.flushall();

  const bytes = Buffer.from([0, 255, 13, 10]);
  await redis.set("bytes", bytes, "EX", 1000);
  assert.deepEqual(await redis.getBuffer("bytes"), bytes);
  await redis.hset("h", { a: 1, b: 2 });
  assert.deepEqual(await redis.hgetall("h"), { a: "1", b: "2" });
  await redis.zadd("z", 1.5, "a", 2, "b");
  assert.deepEqual(await redis.zrange("z", 0, -1, "WITHSCORES"), ["a", "1.5", "b", "2"]);

  const [counted, failed] = await redis.multi().incr("n").lpush("n", "x").exec();
  assert.deepEqual(counted, [null, 1]);
  assert.match(failed[0].message, /^WRONGTYPE/);

  redis.defineCommand("swap", { numberOfKeys: 1, lua: "return redis.call('SET', KEYS[1], ARGV[1], 'GET')" });
  assert.equal(await redis.swap("swapped", "a"), null);
  await redis.script("FLUSH");
  assert.equal(await redis.swap("swapped", "b"), "a");

  await Promise.all(Array.from({ length: 500 }, (_, n) => redis.set(`many:${n}`, n)));
  assert.equal(new Set((await redis.scanStream({ match: "many:*" }).toArray()).flat()).size, 500);

  const other = redis.duplicate();
  const popped = other.blpop("queue", 50);
  await redis.rpush("queue", "job");
  assert.deepEqual(await popped, ["queue", "job"]);

  const id = await other.client("ID");
  await other.subscribe("news");
  const reconnected = once(other, "ready");
  await redis.client("KILL", "ID", id);
  await reconnected;
  const message = once(other, "message");
  while ((await redis.publish("news", "again")) === 0);
  assert.deepEqual(await message, ["news", "again"]);

  await Promise.all([redis.quit(), other.quit()]);
}

work(2).then(() => work(3)).then(() => console.log("finished"));
