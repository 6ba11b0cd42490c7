//! The page, as an operator uses it in Chromium.

use super::{Site, browser::Browser, read_often, users};
use crate::support::{Builder, Server};

fn explain(browser: &mut Browser, key: &str, conclusion: &str) {
    browser.run(&format!("key.value = {}; explain.requestSubmit()", serde_json::json!(key)));
    browser.await_text("#explanation", conclusion, || {});
}

#[test]
fn a_first_visit_leads_from_connecting_to_a_key_and_names_why_it_ends() {
    let Some(mut browser) = Browser::start() else { return };
    let mut site = Site::start(Builder::seawall().args(&["--requirepass", "pw"]));
    browser.open(&format!("http://default:pw@127.0.0.1:{}/", site.port));
    let connect = format!("redis-cli -h 127.0.0.1 -p {} --askpass", site.server.port());
    assert!(browser.await_text("#guide", &connect, || {}).contains("Null entry"));
    browser.await_text("#verdict", "No traffic", || {});
    browser.screenshot("first-visit");

    let writes = [
        vec!["AUTH", "pw"],
        vec!["ZADD", "z", "1", "a"],
        vec!["SET", "привет мир", "v", "EX", "36000"],
    ];
    site.server.client().pipeline(writes);
    browser.await_text("#tiles", "all in memory", || {});
    explain(&mut browser, "привет мир", "Present: a string, in memory. It expires in 10 hours.");
    explain(&mut browser, "nothing", "Absent: there is no such key.");

    site.server.stop();
    browser.await_text("#verdict", "It has stopped, or", || {});
    assert_eq!(browser.text("#link"), "unreachable");
    browser.screenshot("stopped");
    site.server.restart();
    browser.await_text("#link", "live", || {});
    assert!(
        browser.text("#tiles").replace('\n', " ").contains("Keys 2"),
        "{}",
        browser.text("#tiles")
    );
    explain(&mut browser, "z", "Present: a sorted set, on disk. It never expires.");

    site.server
        .client()
        .pipeline([vec!["AUTH", "pw"], vec!["CONFIG", "SET", "requirepass", "new"]]);
    browser.await_text("#verdict", "The name or password was refused", || {});
    assert_eq!(browser.faults, [""; 0]);
}

#[test]
fn the_page_shows_keys_as_text_and_stays_live_under_a_selection_and_a_focus() {
    let Some(mut browser) = Browser::start() else { return };
    let mock = users();
    let site = Site::shielding(&mock);
    let _replica = Server::seawall(&["--replicaof", "127.0.0.1", &site.server.port().to_string()]);
    let client = &mut site.server.client();
    browser.open(&format!("http://127.0.0.1:{}/", site.port));
    let texts = ["<img/src=x>", "привет мир", "東京 駅", "नमस्ते"];
    browser.await_text("#verdict", "do not exist", || {
        texts.iter().for_each(|key| read_often(client, key.as_bytes(), 100));
        read_often(client, b"\xff\n", 100);
    });
    for text in texts.into_iter().chain([r#""\xff\n""#]) {
        browser.await_text("#most_missed", text, || {});
    }
    browser.await_text("#replicas", "s behind", || {});
    assert_eq!(browser.run("document.querySelectorAll('polygon').length"), 8);

    browser.run(
        "window.chosen = document.querySelector('#most_missed button'); chosen.focus({ focusVisible: true });
         getSelection().selectAllChildren(document.querySelector('#tiles h2'))",
    );
    browser.await_text("#most_missed li", "newcomer", || read_often(client, b"newcomer", 1000));
    browser.await_text("#tiles", "all in memory", || _ = client.ok("GET user:1"));
    assert_eq!(
        browser.run("[document.activeElement === chosen, String(getSelection())].join()"),
        "true,Reads a second"
    );
    browser.run("chosen.click()");
    browser.await_text("#explanation", "Absent", || {});
    browser.screenshot("flood");
    assert_eq!(browser.faults, [""; 0]);
}

#[cfg(all(feature = "postgres", feature = "mysql"))]
#[test]
fn a_dead_database_is_one_notice_that_gives_the_reason_also_on_a_phone() {
    use crate::support::database::{Database, Engine, PASSWORD};

    let Some(mut browser) = Browser::start() else { return };
    for (engine, refusal) in
        [(Engine::Postgres, "password authentication failed"), (Engine::MariaDb, "Access denied")]
    {
        let Some(mut database) = Database::with_feed(engine) else { return };
        database
            .run_each("CREATE TABLE users (id bigint PRIMARY KEY); INSERT INTO users VALUES (1);");
        let namespace = |prefix| {
            format!("[[namespaces]]\nprefix = '{prefix}'\nsource = 'shop'\ntable = 'users'\n")
        };
        let namespaces = format!(
            "[sources.shop]\nurl = '{}'\ntimeout = '30s'\nbreaker_cooldown = '1s'\n",
            database.url()
        ) + &namespace("user:")
            + &namespace("a-rather-long-prefix:customer:");
        let start = |password| {
            let builder =
                Builder::seawall().file("n.toml", &namespaces).env("SHOP_PASSWORD", password);
            Site::start(builder.args(&["--namespaces", "n.toml"]))
        };
        let locked_out = start("wrong");
        browser.open(&format!("http://127.0.0.1:{}/", locked_out.port));
        browser.await_text("#verdict", refusal, || {});
        browser.screenshot(&format!("wrong-password-{engine:?}"));

        let site = start(PASSWORD);
        let (client, mut id) = (&mut site.server.client(), 0);
        browser.open(&format!("http://127.0.0.1:{}/", site.port));
        browser.await_text("#verdict", "All calm", || _ = client.run("GET user:1"));
        database.stop();
        let verdict = browser.await_text("#verdict", "refused", || {
            id += 1;
            client.run(&format!("GET user:{id}"));
        });
        browser.await_text("#verdict", "The source shop is failing", || {});
        assert_eq!(browser.run("verdict.children.length"), 1, "{verdict}");

        browser.resize(320);
        browser.await_text("#namespaces", "failing", || {});
        let fits = "[...document.querySelectorAll('.badge, .finding, .tile, td')].every((it) => it.getBoundingClientRect().right <= 320)
            && document.documentElement.scrollWidth <= 320";
        browser.screenshot(&format!("phone-{engine:?}"));
        assert_eq!(browser.run(fits), true);
        browser.resize(1280);

        database.start();
        browser.await_text("#incidents", "The source shop is failing", || {});
        assert_eq!(browser.run("incidents.children.length"), 1, "{}", browser.text("#incidents"));
        assert!(!browser.text("#verdict").contains("source"), "{}", browser.text("#verdict"));
        browser.screenshot(&format!("recovered-{engine:?}"));
    }
    assert_eq!(browser.faults, [""; 0]);
}

#[cfg(all(feature = "postgres", feature = "mysql"))]
#[test]
#[ignore = "takes docs/dashboard.png, in two minutes"]
fn the_picture_in_the_manual() {
    use std::time::{Duration, Instant};

    use crate::support::database::{Database, Engine, PASSWORD};

    let (mut browser, database) =
        (Browser::start().unwrap(), Database::with_feed(Engine::Postgres).unwrap());
    let mut namespaces = format!("[sources.shop]\nurl = '{}'\n", database.url());
    for (name, rows) in [("user", 5000), ("product", 300)] {
        database.run(&format!("CREATE TABLE {name}s (id bigint PRIMARY KEY, name text)"));
        database.fill(&format!("{name}s"), "n, md5(n::text)", rows);
        namespaces += &format!(
            "[[namespaces]]\nprefix = '{name}:'\nsource = 'shop'\ntable = '{name}s'\n\
             warm = 'SELECT id FROM {name}s WHERE id <= 1000'\n"
        );
    }
    let builder = Builder::seawall().env("SHOP_PASSWORD", PASSWORD).file("n.toml", namespaces);
    let site = Site::start(builder.args(&["--namespaces", "n.toml", "--maxmemory", "512mb"]));
    let dark =
        serde_json::json!({ "features": [{ "name": "prefers-color-scheme", "value": "dark" }] });
    browser.call("Emulation.setEmulatedMedia", dark);
    browser.open(&format!("http://127.0.0.1:{}/", site.port));

    let (mut client, began) = (site.server.client(), Instant::now());
    let popular = |count: f64| count.powf(fastrand::f64().powi(2)) as u64;
    for tenth in 0..1230 {
        let flood = if tenth < 700 { 0 } else { (tenth - 700).min(60) * 6 };
        let usual = 200 + (20.0 * (f64::from(tenth) / 70.0).sin()) as u32;
        let requests = (0..usual + flood).map(|number| match (number < usual, number % 10) {
            (true, 0) => format!("SET session:{} active EX 60", fastrand::u16(..)),
            (true, 1 | 2) => format!("GET product:{}", popular(300.0)),
            (true, _) => format!("GET user:{}", popular(5000.0)),
            (false, 0) => {
                format!("GET user:{}", ["admin", "null", "<script>"][popular(4.0) as usize - 1])
            }
            (false, _) => format!("GET user:{}", fastrand::u32(10_000..10_000_000)),
        });
        client.pipeline(requests.map(|line| crate::support::split_words(&line)));
        if tenth == 1200 {
            browser.run("key.value = 'user:7654321'; explain.requestSubmit()");
        }
        std::thread::sleep((Duration::from_millis(100) * tenth).saturating_sub(began.elapsed()));
    }
    browser.screenshot("dashboard");
}
