"""redis-py, in both protocols and with asyncio."""

import asyncio
import sys
import threading
import time

import redis
import redis.asyncio
from redis.cache import CacheConfig

PORT = int(sys.argv[1])


def connect(**options):
    return redis.Redis(host="127.0.0.1", port=PORT, decode_responses=True, socket_timeout=60, **options)


def raises(kind, action):
    try:
        action()
    except kind:
        return True
    return False


def data_types(r):
    assert r.set("s", "é", ex=1000) and r.get("s") == "é" and 900 < r.ttl("s") <= 1000
    assert r.incrbyfloat("f", 1.5) == 1.5
    assert r.hset("h", mapping={"a": 1, "b": 2}) == 2 and r.hgetall("h") == {"a": "1", "b": "2"}
    assert r.hexpire("h", 1000, "a", "none") == [1, -2]
    assert r.rpush("l", 1, 2, 3) == 3 and r.lrange("l", 0, -1) == ["1", "2", "3"]
    assert r.sadd("set", "x", "y") == 2 and r.smembers("set") == {"x", "y"}
    assert r.zadd("z", {"a": 1.5, "b": float("inf")}) == 2
    assert [tuple(pair) for pair in r.zrange("z", 0, -1, withscores=True)] == [("a", 1.5), ("b", float("inf"))]
    assert r.pfadd("hll", *range(100)) and 95 <= r.pfcount("hll") <= 105
    r.geoadd("geo", (13.361389, 38.115556, "Palermo", 15.087269, 37.502669, "Catania"))
    assert r.geodist("geo", "Palermo", "Catania", "km") == 166.2742
    assert raises(redis.ResponseError, lambda: r.lpush("s", 1))

    r.xgroup_create("stream", "group", mkstream=True)
    entry = r.xadd("stream", {"n": 1})
    assert entry in str(r.xreadgroup("group", "me", {"stream": ">"}, block=1000))
    assert r.xpending("stream", "group")["pending"] == 1 and r.xack("stream", "group", entry) == 1
    assert r.xinfo_stream("stream")["length"] == 1

    r.mset({f"many:{n}": n for n in range(500)})
    assert len(set(r.scan_iter("many:*", count=20))) == 500


def documents(r: redis.Redis) -> None:
    assert r.json().set("doc", "$", {"name": "é", "visits": 1, "tags": ["a"]})
    assert r.json().numincrby("doc", "$.visits", 2) == [3]
    assert r.json().arrappend("doc", "$.tags", {"b": None}) == [2]
    assert r.json().get("doc") == {"name": "é", "visits": 3, "tags": ["a", {"b": None}]}
    assert r.json().delete("doc") == 1


def transactions_and_scripts(r):
    assert r.pipeline().incr("n").incr("n").get("n").execute() == [1, 2, "2"]
    with r.pipeline() as pipe:
        pipe.watch("n")
        r.incr("n")
        pipe.multi()
        assert raises(redis.WatchError, pipe.incr("n").execute)

    script = r.register_script("return {redis.call('GET', KEYS[1]), redis.call('GET', 'none'), 7}")
    r.script_flush()
    assert script(keys=["n"]) == ["3", None, 7]
    r.function_load("#!lua name=lib\nredis.register_function('twice', function(_, a) return 2 * a[1] end)", replace=True)
    assert r.fcall("twice", 0, 21) == 42
    with r.lock("lock", timeout=100) as lock:
        assert lock.extend(10) and not r.lock("lock").acquire(blocking=False)
    assert not r.exists("lock")


def messages(r):
    with r.pubsub() as subscriber:
        subscriber.psubscribe("news.*")
        assert subscriber.get_message(timeout=60)["type"] == "psubscribe"
        assert r.publish("news.today", "hello") == 1
        assert subscriber.get_message(timeout=60)["data"] == "hello"
    threading.Timer(0.05, lambda: r.lpush("queue", "job")).start()
    assert tuple(r.brpop("queue", timeout=50)) == ("queue", "job")


def administration(r):
    assert r.client_getname() == "suite" and r.client_info()["db"] == 3
    assert "suite" in [client["name"] for client in r.client_list()]
    assert r.info()["db3"]["keys"] == r.dbsize()
    assert r.config_get("databases") == {"databases": "16"}
    assert r.command()["get"]["arity"] == 2
    assert r.acl_whoami() == "default" and r.memory_usage("s") > 0
    assert isinstance(r.slowlog_get(), list) and abs(r.time()[0] - time.time()) < 60


def local_cache():
    cached, writer = connect(protocol=3, cache_config=CacheConfig()), connect()
    writer.set("tracked", "old")
    assert cached.get("tracked") == cached.get("tracked") == "old" and cached.get_cache().size == 1
    writer.set("tracked", "new")
    while cached.get("tracked") != "new":
        time.sleep(0.01)


async def concurrent():
    async with redis.asyncio.Redis(host="127.0.0.1", port=PORT) as r:
        counts = await asyncio.gather(*(r.incr("concurrent") for _ in range(50)))
        assert sorted(counts) == list(range(1, 51))


for protocol in (2, 3):
    client = connect(protocol=protocol, db=3, client_name="suite")
    client.flushall()
    for work in (data_types, documents, transactions_and_scripts, messages, administration):
        work(client)
local_cache()
asyncio.run(concurrent())
print("finished")
