"""A Django application that caches its objects and never invalidates them, under reads and writes."""

import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import django
import redis
from django.conf import settings

CACHE_PORT, DATABASE_PORT = sys.argv[1:3]
settings.configure(
    INSTALLED_APPS=["django.contrib.contenttypes"],
    CACHES={"default": {"BACKEND": "django.core.cache.backends.redis.RedisCache", "LOCATION": f"redis://127.0.0.1:{CACHE_PORT}"}},
    DATABASES={"default": {"ENGINE": "django.db.backends.postgresql", "HOST": "127.0.0.1", "PORT": DATABASE_PORT, "NAME": "shop", "USER": "postgres"}},
)
django.setup()

from django.core.cache import cache
from django.db import models

IDS = range(1, 6)


class User(models.Model):
    name = models.TextField()

    class Meta:
        app_label = "contenttypes"  # An object is unpickled through an installed app.
        db_table = "users"


def load(id: int) -> User:
    user = User.objects.get(pk=id)
    time.sleep(random.random() / 100)  # Time for a write to overtake this read.
    return user


def by_hand(id: int) -> User:
    user = cache.get(f"user:{id}")
    if user is None:
        user = load(id)
        cache.set(f"user:{id}", user, 3600)
    return user


def by_get_or_set(id: int) -> User:
    return cache.get_or_set(f"user:{id}", lambda: load(id), 3600)


def work(worker: int) -> None:
    for _ in range(15):
        id = random.choice(IDS)
        if worker < 2:
            User.objects.filter(pk=id).update(name=str(random.random()))
            time.sleep(0.003)
        else:
            (by_hand if worker % 2 else by_get_or_set)(id)


observer = redis.Redis(port=int(CACHE_PORT))
with ThreadPoolExecutor(6) as workers:
    for _ in range(12):
        observer.execute_command("SW.SYNC", "TIMEOUT", 60000)
        list(workers.map(work, range(6)))
        observer.execute_command("SW.SYNC", "TIMEOUT", 60000)
        for user in User.objects.all():
            assert by_hand(user.pk).name == user.name, f"user {user.pk} is old"

# When its write is dropped, get_or_set misses once more and writes nothing. That miss counts for 10 s.
deadline = time.monotonic() + 60
for user in User.objects.all():
    while (cached := cache.get(f"user:{user.pk}")) is None:
        assert time.monotonic() < deadline, f"user {user.pk} is never cached"
        cache.set(f"user:{user.pk}", load(user.pk), 3600)
        time.sleep(0.1)
    assert cached.name == user.name, f"user {user.pk} is old"
print("finished")
