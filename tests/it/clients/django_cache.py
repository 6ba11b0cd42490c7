"""Django's Redis cache backend, and sessions kept in it."""

import sys
import time

import django
from django.conf import settings

backend = {"BACKEND": "django.core.cache.backends.redis.RedisCache", "LOCATION": f"redis://127.0.0.1:{sys.argv[1]}/1"}
settings.configure(CACHES={"default": backend}, SECRET_KEY="test")
django.setup()

from django.contrib.sessions.backends.cache import SessionStore
from django.core.cache import cache

cache.set("user", {"name": "Zoë", "tags": [1, 2]}, 300)
assert cache.get("user") == {"name": "Zoë", "tags": [1, 2]}
assert not cache.add("user", "other") and cache.add("fresh", None)
assert cache.get_or_set("computed", lambda: 41) == 41 and cache.incr("computed") == 42
cache.set_many({"a": 1, "b": b"\x00" * 100_000}, 300)
assert cache.get_many(["a", "b", "none"]) == {"a": 1, "b": b"\x00" * 100_000}
assert cache.touch("a", None) and not cache.touch("none")
assert cache.incr_version("a") == 2 and cache.get("a", version=2) == 1 and not cache.has_key("a")
cache.delete_many(["b", "fresh"])
assert cache.get("b") is None

cache.set("brief", 1, 1)
time.sleep(1.1)
assert cache.get("brief") is None

session = SessionStore()
session["cart"] = [3]
session.create()
assert SessionStore(session.session_key)["cart"] == [3]
cache.clear()
assert "cart" not in SessionStore(session.session_key)
print("finished")
