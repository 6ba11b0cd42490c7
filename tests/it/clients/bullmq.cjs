const assert = require("node:assert/strict");
const { FlowProducer, Queue, QueueEvents, Worker } = require("bullmq");

const connection = { host: "127.0.0.1", port: Number(process.argv[2]) };

async function work() {
  const queue = new Queue("suite", { connection });
  const events = new QueueEvents("suite", { connection, lastEventId: "0" });
  const flows = new FlowProducer({ connection });
  const order = [];
  const handlers = {
    double: async (job) => 2 * job.data.n,
    ranked: async (job) => order.push(job.opts.priority),
    flaky: async (job) => (job.attemptsMade < 2 ? Promise.reject(new Error("again")) : "done"),
    broken: async () => Promise.reject(new Error("as planned")),
    sum: async (job) => Object.values(await job.getChildrenValues()).reduce((a, b) => a + b),
  };
  const result = (job) => job.waitUntilFinished(events);

  const ranked = await queue.addBulk([3, 1, 2].map((priority) => ({ name: "ranked", opts: { priority } })));
  const worker = new Worker("suite", (job) => handlers[job.name](job), { connection });
  for (const part of [queue, events, flows, worker]) part.on("error", assert.ifError);
  await Promise.all(ranked.map(result));
  assert.deepEqual(order, [1, 2, 3]);

  worker.concurrency = 4;
  const numbers = Array.from({ length: 8 }, (_, n) => n);
  const jobs = await queue.addBulk(numbers.map((n) => ({ name: "double", data: { n } })));
  assert.deepEqual(await Promise.all(jobs.map(result)), numbers.map((n) => 2 * n));
  assert.equal(await result(await queue.add("double", { n: 4 }, { delay: 100 })), 8);
  assert.equal(await result(await queue.add("flaky", {}, { attempts: 3, backoff: 20 })), "done");
  await assert.rejects(result(await queue.add("broken", {})), /as planned/);

  const children = [1, 2, 3].map((n) => ({ name: "double", queueName: "suite", data: { n } }));
  assert.equal(await result((await flows.add({ name: "sum", queueName: "suite", children })).job), 12);

  assert.deepEqual(await queue.getJobCounts("completed", "failed"), { completed: 17, failed: 1 });
  assert.equal((await queue.getWorkers()).length, 1);
  await worker.close();
  await queue.obliterate();
  assert.equal(await queue.getJobCountByTypes("completed"), 0);
  await Promise.all([queue.close(), events.close(), flows.close()]);
}

work().then(() => console.log("finished"));
