//! The verdict is never calm while clients are in trouble.

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    thread::sleep,
    time::{Duration, Instant},
};

use rustix::process::Signal;
use serde_json::Value as Json;

use super::{Site, users};
use crate::support::{Builder, PATIENCE, Server, http_mock::HttpMock};

impl Site {
    /// Those that are current, or else those that have ended.
    pub(super) fn notices(&self, are_current: bool) -> Vec<Json> {
        let all = self.overview("")["findings"].as_array().unwrap().clone();
        all.into_iter().filter(|it| it["is_current"] == are_current).collect()
    }

    /// Repeats `traffic` until such a notice has `words`.
    #[track_caller]
    pub(super) fn await_notice(
        &self,
        is_current: bool,
        words: &str,
        mut traffic: impl FnMut(),
    ) -> Json {
        let start = Instant::now();
        loop {
            traffic();
            let notices = self.notices(is_current);
            if let Some(found) = notices.iter().find(|it| it.to_string().contains(words)) {
                return found.clone();
            }
            assert!(
                start.elapsed() < PATIENCE,
                "no {words:?} in {}",
                self.overview("")["findings"]
            );
            sleep(Duration::from_millis(100));
        }
    }
}

#[test]
fn a_source_that_fails_now_and_then_or_under_light_traffic_shows_and_clears() {
    let requests = AtomicU64::new(0);
    let mock = HttpMock::new(move |_| {
        ([500, 200, 200, 200][requests.fetch_add(1, Relaxed) as usize % 4], "row".into())
    });
    let site = Site::shielding(&mock);
    let (mut client, mut id) = (site.server.client(), 0);
    let mut read = || {
        id += 1;
        client.run(&format!("GET user:{id}"));
    };
    let notice = site.await_notice(true, "got an error", &mut read);
    assert_eq!(notice["finding"]["title"], "The source shop is failing");
    mock.answer_with(|_| (200, "row".into()));
    site.await_notice(false, "The source shop is failing", &mut read);

    mock.answer_with(|_| (503, String::new()));
    read();
    let notice = site.await_notice(true, "Its latest query failed", || {});
    assert!(notice["finding"]["cause"].as_str().unwrap().contains("503"), "{notice}");
    site.server.client().ok("ACL SETUSER scraper on >p +info");
    let public = site.overview("scraper:p").to_string();
    assert!(public.contains("A source is failing") && !public.contains("shop"), "{public}");
}

#[test]
fn refused_writes_name_their_setting_and_unforeseen_errors_show_too() {
    let site = Site::start(Builder::seawall().args(&["--save", "", "--maxmemory", "1"]));
    let client = &mut site.server.client();
    site.await_notice(true, "refused at maxmemory", || _ = client.run("RPUSH list element"));
    client.ok("CONFIG SET maxmemory 0 min-replicas-to-write 1");
    site.await_notice(true, "refused by min-replicas-to-write", || {});
    site.await_notice(true, "most often NOVEL", || {
        _ = client.run(r#"EVAL "return {err='NOVEL trouble'}" 0"#)
    });
    assert!(site.overview("")["served"]["now"]["errors"].as_f64().unwrap() > 0.0);
}

#[test]
fn slow_commands_and_a_busy_script_show() {
    let settings = ["--enable-debug-command", "yes", "--busy-reply-threshold", "10"];
    let site = Site::start(Builder::seawall().args(&settings));
    let (client, runner) = (&mut site.server.client(), &mut site.server.client());
    client.ok("DEBUG SLEEP 0.6");
    site.await_notice(true, "The slowest, DEBUG, took about", || {});
    runner.send(r#"EVAL "redis.call('GET', 'k') while true do end" 0"#);
    site.await_notice(true, "A script is holding up every client", || {});
    client.ok("SCRIPT KILL");
    site.await_notice(false, "A script is holding up every client", || {});
}

#[test]
fn readers_who_wait_for_a_slow_source_show() {
    let mock = users();
    let site = Site::shielding(&mock);
    let client = &mut site.server.client();
    mock.hold(true);
    client.send("GET user:1");
    site.await_notice(true, "Clients are kept waiting", || {});
    mock.hold(false);
    site.await_notice(true, "waited over 250 ms", || {});
}

#[test]
fn a_replica_that_lags_or_leaves_shows() {
    let site = Site::start(Builder::seawall());
    let mut replica =
        Server::seawall(&["--replicaof", "127.0.0.1", &site.server.port().to_string()]);
    let (client, name) =
        (&mut site.server.client(), format!("The replica 127.0.0.1:{}", replica.port()));
    client.ok("SET k v");
    client.check("WAIT 1 0", "1");
    replica.signal(Signal::STOP);
    client.call(&["SET", "k", &"x".repeat(2 << 20)]);
    let notice = site.await_notice(true, &format!("{name} is behind"), || {});
    assert!(notice["finding"]["text"].as_str().unwrap().contains("2.00M"), "{notice}");
    replica.kill();
    site.await_notice(true, &format!("{name} has left"), || {});
    replica.restart();
    site.await_notice(false, &name, || {});
}

#[test]
fn a_flood_shows_beside_unrelated_writes_and_keeps_its_peak_while_filled_misses_are_none() {
    let site = Site::start(Builder::seawall());
    let (client, mut id) = (&mut site.server.client(), 0);
    let mut miss_and_write = |written: &str| {
        let pairs = (id..id + 150).flat_map(|id| {
            [
                vec!["GET".into(), format!("read:{id}")],
                vec!["SET".into(), format!("{written}:{id}"), "v".into()],
            ]
        });
        client.pipeline(pairs);
        id += 150;
    };
    let ticks = || site.overview("")["ticks"].as_array().unwrap().len();
    while ticks() < 4 {
        miss_and_write("read");
        sleep(Duration::from_millis(100));
    }
    assert!(!site.overview("")["findings"].to_string().contains("penetration"));

    let rate = |notice: Json| -> u64 {
        notice["finding"]["text"].as_str().unwrap().split(' ').next().unwrap().parse().unwrap()
    };
    let mut highest = 0;
    while ticks() < 9 || highest == 0 {
        highest =
            highest.max(rate(site.await_notice(true, "penetration", || miss_and_write("other"))));
        sleep(Duration::from_millis(100));
    }
    assert!(rate(site.await_notice(false, "penetration", || {})) >= highest);
}
