// One of Node's cluster clients, by name. It counts from "counting" until the key `stop` exists.

const assert = require("node:assert/strict");
const { once } = require("node:events");
const { setTimeout: sleep } = require("node:timers/promises");

const [port, name] = [Number(process.argv[2]), process.argv[3]];
const keys = Array.from({ length: 40 }, (_, n) => `${name}:${n}`);

function ioredisCluster(options) {
  const { Cluster } = require("ioredis");
  return new Cluster([{ host: "127.0.0.1", port }], { slotsRefreshTimeout: 60000, ...options });
}

async function count(redis, round) {
  console.log("counting");
  for (let number = 1; !(await redis.exists("stop")); number++) {
    await round(number);
    await redis.incr(`rounds:${name}`);
    await sleep(2);
  }
}

const increments = (redis) => async (number) =>
  assert.deepEqual(await Promise.all(keys.map((key) => redis.incr(key))), keys.map(() => number));

const clients = {
  async ioredis() {
    const redis = ioredisCluster();
    assert.deepEqual(await redis.multi().rpush("{io}a", "x").lmove("{io}a", "{io}b", "LEFT", "LEFT").exec(), [[null, 1], [null, "x"]]);
    assert.deepEqual(await redis.blpop("{io}a", "{io}b", 50), ["{io}b", "x"]);
    redis.defineCommand("swap", { numberOfKeys: 1, lua: "return redis.call('SET', KEYS[1], ARGV[1], 'GET')" });
    assert.equal(await redis.swap("{io}swapped", "a"), null);
    await assert.rejects(redis.mget("a", "b"), /CROSSSLOT/);

    const other = ioredisCluster({ scaleReads: "slave" });
    while ((await other.get("{io}swapped")) !== "a");
    await other.subscribe("io-news");
    for (const node of redis.nodes("master")) {
      const message = once(other, "message");
      await node.publish("io-news", node.options.port);
      assert.deepEqual(await message, ["io-news", String(node.options.port)]);
    }
    other.disconnect();

    await count(redis, increments(redis));
    redis.disconnect();
  },

  async "node-redis"() {
    const { createCluster } = require("redis");
    const connect = (options) =>
      createCluster({ rootNodes: [{ url: `redis://127.0.0.1:${port}` }], defaults: { socket: { connectTimeout: 60000 } }, ...options }).connect();
    const [redis, other] = [await connect({ RESP: 3 }), await connect({ RESP: 2, useReplicas: true })];
    assert.deepEqual(await redis.multi().rPush("{nr}a", "x").lMove("{nr}a", "{nr}b", "LEFT", "LEFT").exec(), [1, "x"]);
    assert.equal(await redis.eval("return redis.call('LLEN', KEYS[1])", { keys: ["{nr}b"] }), 1);
    while ((await other.lLen("{nr}b")) !== 1);
    for (const [subscribe, publish] of [["subscribe", "publish"], ["sSubscribe", "sPublish"]]) {
      const { promise, resolve } = Promise.withResolvers();
      await other[subscribe]("nr-news", resolve);
      await redis[publish]("nr-news", publish);
      assert.equal(await promise, publish);
    }
    other.destroy();

    await count(redis, increments(redis));
    redis.destroy();
  },

  async bullmq() {
    const { Queue, QueueEvents, Worker } = require("bullmq");
    const connection = ioredisCluster({ redisOptions: { maxRetriesPerRequest: null } });
    const options = { connection, prefix: "{a}" };
    const [queue, events] = [new Queue("suite", options), new QueueEvents("suite", { ...options, lastEventId: "0" })];
    let [added, worked] = [0, 0];
    const worker = new Worker("suite", async (job) => (worked++, 2 * job.data.n), { ...options, concurrency: 2 });
    for (const part of [queue, events, worker]) part.on("error", assert.ifError);
    const round = async (n) => {
      const jobs = await queue.addBulk([0, 5].map((delay) => ({ name: "double", data: { n }, opts: { delay } })));
      added += jobs.length;
      assert.deepEqual(await Promise.all(jobs.map((job) => job.waitUntilFinished(events))), [2 * n, 2 * n]);
    };
    await round(0);
    await count(connection, round);
    assert.deepEqual([worked, await queue.getJobCounts("completed", "failed")], [added, { completed: added, failed: 0 }]);
  },
};

clients[name]().then(() => process.stdout.write("finished\n", () => process.exit()));
