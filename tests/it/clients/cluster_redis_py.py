"""redis-py's cluster client. It counts from "counting" until the key `stop` exists."""

import sys

from redis.cluster import LoadBalancingStrategy, RedisCluster

PORT = int(sys.argv[1])
KEYS = [f"py:{n}" for n in range(40)]


def connect(**options):
    return RedisCluster(host="127.0.0.1", port=PORT, decode_responses=True, socket_timeout=60, **options)


def message(subscriber_get):
    while (got := subscriber_get()) is None or "message" not in got["type"]:
        pass
    return got["data"]


for protocol in (2, 3):
    redis = connect(protocol=protocol)
    redis.mset_nonatomic({key: key for key in KEYS})
    assert redis.mget_nonatomic(KEYS) == KEYS
    assert sorted(set(redis.scan_iter(match="py:*"))) == sorted(KEYS)
    assert redis.cluster_keyslot("py:1") == redis.keyslot("py:1")
    assert redis.eval("return redis.call('GET', KEYS[1])", 1, "py:1") == "py:1"
    assert redis.evalsha(redis.script_load("return KEYS[1]"), 1, "py:2") == "py:2"
    with redis.pipeline(transaction=True) as both:
        assert both.rpush("{py}a", "x").lmove("{py}a", "{py}b").execute() == [1, "x"]
    assert list(redis.blpop(["{py}a", "{py}b"], 50)) == ["{py}b", "x"]

    replicas = connect(protocol=protocol, load_balancing_strategy=LoadBalancingStrategy.ROUND_ROBIN)
    while [replicas.get(key) for key in 2 * KEYS] != 2 * KEYS:
        pass

    subscriber = redis.pubsub()
    subscriber.ssubscribe("py-shard")
    while redis.spublish("py-shard", "hello") == 0:
        pass
    assert message(lambda: subscriber.get_sharded_message(timeout=1)) == "hello"
    subscriber.close()
    assert redis.delete(*KEYS) == len(KEYS)

print("counting", flush=True)
count = 0
while not redis.exists("stop"):
    assert [redis.incr(key) for key in KEYS] == [count + 1] * len(KEYS)
    pipeline = redis.pipeline()
    for key in KEYS:
        pipeline.incr(key)
    count += 2
    assert pipeline.execute() == [count] * len(KEYS)
    redis.incr("rounds:redis-py")
print("finished")
