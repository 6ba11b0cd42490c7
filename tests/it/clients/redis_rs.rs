use std::{collections::HashMap, thread};

use redis::{Commands, RedisResult, Script};

use super::subject;

#[test]
fn in_both_protocols() -> RedisResult<()> {
    let server = subject();
    for protocol in ["resp2", "resp3"] {
        server.client().ok("FLUSHALL");
        let url = format!("redis://{}/5?protocol={protocol}", server.addr());
        work(&redis::Client::open(url)?)?;
    }
    Ok(())
}

fn work(client: &redis::Client) -> RedisResult<()> {
    let mut redis = client.get_connection()?;
    let () = redis.set_ex("bytes", b"\0\xff", 1000)?;
    assert_eq!(redis.get::<_, Vec<u8>>("bytes")?, b"\0\xff");
    let () = redis.hset_multiple("hash", &[("a", 1), ("b", 2)])?;
    let expected = HashMap::from([("a".to_owned(), 1), ("b".to_owned(), 2)]);
    assert_eq!(redis.hgetall::<_, HashMap<String, i32>>("hash")?, expected);
    let () = redis.zadd("scores", "a", 1.5)?;
    let scores: Vec<(String, f64)> = redis.zrange_withscores("scores", 0, -1)?;
    assert_eq!(scores, [("a".to_owned(), 1.5)]);
    assert_eq!(redis.scan::<String>()?.collect::<RedisResult<Vec<_>>>()?.len(), 3);
    assert_eq!(Script::new("return ARGV[1] + 1").arg(41).invoke::<i32>(&mut redis)?, 42);

    let add_twenty_optimistically = || -> RedisResult<()> {
        let mut redis = client.get_connection()?;
        (0..20).try_for_each(|_| {
            redis::transaction(&mut redis, &["count"], |redis, pipe| {
                let count: Option<i32> = redis.get("count")?;
                pipe.set("count", count.unwrap_or(0) + 1).ignore().query(redis)
            })
        })
    };
    thread::scope(|scope| {
        let threads = [(); 4].map(|()| scope.spawn(add_twenty_optimistically));
        threads.into_iter().try_for_each(|thread| thread.join().unwrap())
    })?;
    assert_eq!(redis.get::<_, i32>("count")?, 80);

    let mut subscriber = client.get_connection()?;
    let mut subscriber = subscriber.as_pubsub();
    subscriber.subscribe("news")?;
    let () = redis.publish("news", "hello")?;
    assert_eq!(subscriber.get_message()?.get_payload::<String>()?, "hello");
    Ok(())
}
