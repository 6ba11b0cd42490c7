"""Writes through Sentinel, and prints each write that WAIT confirmed on both replicas."""

import itertools
import sys
import time

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

PORTS = [int(port) for port in sys.argv[1:]]
ONCE = Retry(NoBackoff(), 0)

sentinel = redis.Sentinel([("127.0.0.1", port) for port in PORTS], sentinel_kwargs={"retry": ONCE})
primary = sentinel.master_for("cache", socket_timeout=5, retry=ONCE)

for number in itertools.count():
    try:
        _, replicas, port = primary.pipeline(transaction=False).set(f"write:{number}", number).wait(2, 200).info("server").execute()
        print(number, replicas, port["tcp_port"], flush=True)
    except (redis.ConnectionError, redis.TimeoutError, redis.ReadOnlyError):
        pass
    time.sleep(0.01)
