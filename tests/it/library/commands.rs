//! Redis commands in process.

use std::time::Duration;

use seawall::{
    Cache, ErrorKind,
    server::{Reply, Server},
};
use tokio::{net::TcpListener, sync::oneshot, time::timeout};

use super::{eventually, text};
use crate::support::Client;

fn bytes(text: &'static str) -> Reply {
    Reply::Bytes(text.into())
}

#[tokio::test]
async fn commands_share_the_handles_keys_and_give_whole_replies() {
    let cache = Cache::in_memory().await.unwrap().select(2).unwrap();
    cache.set("count", "41").await.unwrap();
    assert_eq!(cache.command(["INCR", "count"]).await.unwrap(), Reply::Int(42));
    let script = ["EVAL", "return {redis.call('GET', KEYS[1]), {}, false}", "1", "count"];
    let expected = vec![bytes("42"), Reply::Array(vec![]), Reply::Nil];
    assert_eq!(cache.command(script).await.unwrap(), Reply::Array(expected));

    let items = Vec::from_iter((0..3000).map(|length| "\r\n".repeat(length % 200)));
    cache.command(["RPUSH", "list"].into_iter().chain(items.iter().map(|it| &**it))).await.unwrap();
    let listed = cache.command(["LRANGE", "list", "0", "-1"]).await.unwrap().into_array().unwrap();
    assert!(listed.iter().map(|it| it.as_str().unwrap()).eq(&items));
    assert_eq!(cache.command(["GET", "list"]).await.unwrap_err().kind(), ErrorKind::WrongType);
    assert_eq!(cache.command(["NONSENSE"]).await.unwrap_err().kind(), ErrorKind::Refused);
    assert_eq!(cache.command([""; 0]).await.unwrap_err().kind(), ErrorKind::Refused);

    let mut connection = cache.connect().unwrap();
    for line in ["HELLO 3", "MULTI", "HSET h a 1", "HGETALL h", "ZINCRBY z 1.5 m", "INCR h"] {
        connection.command(line.split(' ')).await.unwrap();
    }
    let replies = connection.command(["EXEC"]).await.unwrap().into_array().unwrap();
    assert_eq!(replies[1..3], [Reply::Map(vec![(bytes("a"), bytes("1"))]), Reply::Double(1.5)]);
    assert!(matches!(&replies[3], Reply::Error(it) if it.starts_with("WRONGTYPE")));
    assert!(connection.command(["INFO"]).await.unwrap().as_str().unwrap().starts_with("# Server"));
    cache.close().await.unwrap();
    assert!(cache.command(["GET", "count"]).await.is_err());
}

#[tokio::test]
async fn a_blocked_command_is_woken_and_a_cancelled_one_takes_nothing() {
    let cache = Cache::in_memory().await.unwrap();
    let blocked = async |count| {
        let info = cache.command(["INFO", "clients"]).await.unwrap();
        info.as_str().unwrap().contains(&format!("blocked_clients:{count}"))
    };
    let mut connection = cache.connect().unwrap();
    assert!(
        timeout(Duration::from_millis(10), connection.command(["BLPOP", "q", "0"])).await.is_err()
    );
    assert_eq!(connection.command(["PING"]).await.unwrap_err().kind(), ErrorKind::Closed);
    drop(connection);
    eventually("it has left", async || blocked(0).await).await;
    let (popped, ()) = tokio::join!(cache.command(["BLPOP", "q", "0"]), async {
        eventually("it blocks", async || blocked(1).await).await;
        cache.command(["RPUSH", "q", "job"]).await.unwrap();
    });
    assert_eq!(popped.unwrap(), Reply::Array(vec![bytes("q"), bytes("job")]));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_server_that_starts_later_shares_its_channels_and_keeps_its_password() {
    let cache = Cache::in_memory().await.unwrap();
    let mut subscriber = cache.connect().unwrap();
    subscriber.command(["SUBSCRIBE", "news"]).await.unwrap();
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (address, (stop, stopped)) = (listener.local_addr().unwrap(), oneshot::channel::<()>());
    let server = tokio::spawn(
        Server::new(&cache).directive("requirepass", "secret").serve(listener, stopped),
    );
    let mut client = Client::connect(address).unwrap();
    client.check("GET a", "-NOAUTH Authentication required.");
    client.check("AUTH secret", "+OK");
    client.check("PUBLISH news hello", "1");
    assert_eq!(subscriber.receive().await.unwrap().into_array().unwrap()[2], bytes("hello"));
    cache.command(["SET", "a", "1"]).await.unwrap();
    drop(stop);
    server.await.unwrap().unwrap();
    assert_eq!(cache.command(["PING"]).await.unwrap_err().kind(), ErrorKind::Closed);
    assert_eq!(text(&cache, "a").await.unwrap(), "1");
}
