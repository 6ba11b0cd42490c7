//! What `http-port` serves, seen by an HTTP client, by promtool and by Chromium.

mod browser;
mod cluster;
mod page;
mod trouble;

use std::{
    fs::{self, File},
    io::{Read, Write},
    net::{Ipv4Addr, TcpStream},
    path::Path,
    process::{Command, Stdio},
};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value as Json, json};

use crate::support::{
    Builder, Client, PATIENCE, Process, Server, free_port, http_mock::HttpMock, system_program,
    wait_for, wait_until,
};

const DEPLOY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy");

struct Site {
    server: Server,
    port: u16,
}

struct Page {
    status: u16,
    head: String,
    body: String,
}

impl Site {
    fn start(builder: Builder) -> Self {
        let port = free_port();
        Self { server: builder.args(&["--http-port", &port.to_string()]).start(), port }
    }

    /// With `user:` in front of `mock`.
    fn shielding(mock: &HttpMock) -> Self {
        let namespaces = format!(
            "[sources.shop]\nurl = '{}'\ntimeout = '30s'\nbreaker_cooldown = '1h'\n\
             [[namespaces]]\nprefix = 'user:'\nsource = 'shop'\npath = '/{{id}}'\nid_max_len = 5\n\
             fresh_for = '1h'\nnull_for = '1h'\n\
             [[namespaces]]\nprefix = 'a\"\\b'\ndb = 1\n",
            mock.url()
        );
        let builder = Builder::seawall().file("namespaces.toml", namespaces);
        Self::start(builder.args(&["--namespaces", "namespaces.toml", "--maxdisk", "1gb"]))
    }

    fn request(&self, method_and_path: &str, host: &str, login: &str) -> Page {
        let mut stream = TcpStream::connect((Ipv4Addr::LOCALHOST, self.port)).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        let mut request = format!("{method_and_path} HTTP/1.1\r\nHost: {host}\r\n");
        if !login.is_empty() {
            request += &format!("Authorization: Basic {}\r\n", BASE64_STANDARD.encode(login));
        }
        stream.write_all((request + "\r\n").as_bytes()).unwrap();
        let mut answer = String::new();
        stream.read_to_string(&mut answer).unwrap();
        let (head, body) = answer.split_once("\r\n\r\n").unwrap();
        Page { status: head[9..12].parse().unwrap(), head: head.into(), body: body.into() }
    }

    fn get_as(&self, login: &str, path: &str) -> Page {
        self.request(&format!("GET {path}"), "localhost", login)
    }

    fn get(&self, path: &str) -> Page {
        self.get_as("", path)
    }

    fn overview(&self, login: &str) -> Json {
        serde_json::from_str(&self.get_as(login, "/api/overview").body).unwrap()
    }

    fn metric(&self, series: &str) -> f64 {
        let (text, start) = (self.get("/metrics").body, format!("seawall_{series} "));
        let value = text.lines().find_map(|line| line.strip_prefix(&start));
        value.unwrap_or_else(|| panic!("no {series} in {text}")).parse().unwrap()
    }

    /// Repeats `traffic` until the dashboard calls it `pattern`, in a text that has `words`.
    fn await_verdict(&self, pattern: &str, words: &str, mut traffic: impl FnMut()) {
        wait_for(pattern, || {
            traffic();
            let overview = self.overview("");
            let found =
                overview["findings"].as_array()?.iter().find(|it| it["pattern"] == pattern)?;
            assert_eq!(found["prefixes"][0], "user:");
            found["finding"]["text"].as_str()?.contains(words).then_some(())
        })
    }
}

fn users() -> HttpMock {
    HttpMock::new(
        |path| if path.starts_with("/no") { (404, String::new()) } else { (200, "row".into()) },
    )
}

fn read_often(client: &mut Client, key: &[u8], times: usize) {
    client.pipeline(vec![[b"GET", key]; times]);
}

fn keys(list: &Json) -> Vec<&str> {
    list.as_array().unwrap().iter().map(|it| it["key"].as_str().unwrap()).collect()
}

/// What it printed. It must succeed.
fn run(command: Command, input: impl Into<Stdio>, dir: &Path) -> String {
    let mut process = Process::spawn_with_input(command, input, &dir.join("tool.log"));
    assert!(process.wait().success(), "{}", process.log());
    process.log()
}

#[test]
fn metrics_count_each_layer_and_satisfy_promtool() {
    let mock = users();
    let site = Site::shielding(&mock);
    let mut client = site.server.client();
    for (key, times) in [("user:1", 6), ("user:no", 4), ("user:too-long", 2), ("plain", 7)] {
        (0..times).for_each(|_| drop(client.call(&["GET", key])));
    }
    for (series, value) in [
        (r#"hits_total{namespace="user:"}"#, 6.0),
        (r#"hit_ratio{namespace="user:"}"#, 0.5),
        (r#"misses_total{namespace="(none)",db="all"}"#, 7.0),
        (r#"misses_total{namespace="a\"\\b",db="1"}"#, 0.0),
        (r#"source_absences_total{namespace="user:"}"#, 1.0),
        (r#"source_query_seconds_count{namespace="user:"}"#, 2.0),
        (r#"load_wait_seconds_count{namespace="user:"}"#, 2.0),
        (r#"null_entries{namespace="user:"}"#, 1.0),
        (r#"command_seconds_count{command="get"}"#, 19.0),
    ] {
        assert_eq!(site.metric(series), value, "{series}");
    }
    for (layer, reads) in [("source", 2.0), ("null_entry", 3.0), ("validation", 2.0)] {
        let series = format!(r#"answers_total{{namespace="user:",layer="{layer}"}}"#);
        wait_until(layer, || site.metric(&series) == reads);
    }

    assert_promtool_accepts(&site);
}

fn assert_promtool_accepts(site: &Site) {
    let Some(promtool) = system_program("promtool") else { return };
    let (dir, mut check) = (site.server.dir(), Command::new(promtool));
    fs::write(dir.join("metrics"), site.get("/metrics").body).unwrap();
    check.args(["check", "metrics"]);
    run(check, File::open(dir.join("metrics")).unwrap(), dir);
}

#[test]
fn alerts_pass_their_tests_and_what_is_shipped_names_real_metrics() {
    let (mock, nobody) = (users(), free_port().to_string());
    let site = Site::shielding(&mock);
    site.server.client().ok(&format!("REPLICAOF 127.0.0.1 {nobody}"));
    let metrics = wait_for("the disk is measured", || {
        Some(site.get("/metrics").body).filter(|text| text.contains("store_limit_bytes"))
    });
    let node = Site::start(Builder::seawall().args(&["--cluster-enabled", "emulated"]));
    let metrics = metrics + &node.get("/metrics").body;
    let names = regex::Regex::new("(seawall_[a-z_]+?)(?:_bucket|_count|_sum)?\\b").unwrap();
    for file in ["alerts.yml", "grafana.json", "../docs/monitoring.md"] {
        let text = fs::read_to_string(Path::new(DEPLOY).join(file)).unwrap();
        for (_, [name]) in names.captures_iter(&text).map(|found| found.extract()) {
            let is_known =
                metrics.contains(&format!("# TYPE {name} ")) || name == "seawall_version";
            assert!(is_known, "{file} names {name}");
        }
    }
    let Some(promtool) = system_program("promtool") else { return };
    let mut test = Command::new(promtool);
    test.args(["test", "rules", "alerts.test.yml"]).current_dir(DEPLOY);
    run(test, Stdio::null(), site.server.dir());
}

#[test]
fn penetration_breakdown_and_avalanche_are_put_in_words() {
    let mock = users();
    let site = Site::shielding(&mock);
    let mut client = site.server.client();
    assert_eq!(site.overview("")["findings"], json!([]));

    let mut crowd: Vec<_> = (0..80).map(|_| site.server.client()).collect();
    let mut round = 0;
    site.await_verdict("breakdown", "shared a load", || {
        round += 1;
        mock.hold(true);
        crowd.iter_mut().for_each(|reader| reader.send(&format!("GET user:{round}")));
        wait_until("all wait", || client.info("shield").int("coalesced_waits") >= 79 * round);
        mock.hold(false);
        crowd.iter_mut().for_each(|reader| assert_eq!(reader.read(), "row"));
    });

    site.await_verdict("penetration", "by null entries", || {
        read_often(&mut client, b"user:no", 2000)
    });
    assert_eq!(keys(&site.overview("")["most_missed"]), ["user:no"]);

    mock.answer_with(|_| (500, String::new()));
    site.await_verdict("source", "circuit breaker", || drop(client.run("GET user:new")));
    assert_eq!(site.metric(r#"breaker_state{namespace="user:"}"#), 2.0);
    assert_eq!(site.metric(r#"traffic_pattern{namespace="user:",pattern="avalanche"}"#), 1.0);
    assert!(site.metric(r#"unavailable_reads_total{namespace="user:"}"#) > 0.0);
    assert_eq!(site.get("/readyz").status, 200);
}

#[test]
fn a_visitor_sees_what_their_user_could() {
    let site = Site::start(Builder::seawall());
    let mut client = site.server.client();
    let long = format!("{}:mine", "x".repeat(251)) + ":not";
    client.ok(&format!("MSET a:mine 1 secret 1 {long} 1"));
    client.ok("ACL SETUSER scraper on >p +info");
    client.ok("ACL SETUSER tenant on >p:q +@all ~*:mine");
    client.ok("ACL SETUSER app on >p +@read ~*");
    client.ok("CONFIG SET requirepass admin");

    for path in ["/", "/main.js", "/metrics", "/api/overview", "/api/explain?key=a"] {
        let page = site.get(path);
        assert!(page.status == 401 && page.head.contains("www-authenticate: Basic"), "{path}");
        let statuses = ["default:no", "nobody:p", "app:p", "default:admin", ":admin"]
            .map(|login| site.get_as(login, path).status);
        assert_eq!(statuses, [401, 401, 403, 200, 200], "{path}");
    }
    assert_eq!(["/healthz", "/readyz"].map(|path| site.get(path).status), [200, 200]);
    assert_eq!(client.info("stats").int("acl_access_denied_auth"), 10);

    wait_until("the keys are ranked", || {
        client.ok(&format!("MGET a:mine secret {long}"));
        keys(&site.overview(":admin")["hottest"]).len() == 3
    });
    assert_eq!(keys(&site.overview("tenant:p:q")["hottest"]), ["a:mine"]);
    assert_eq!(site.overview("scraper:p")["hottest"], Json::Null);
    let explain = |login, query| site.get_as(login, &format!("/api/explain?{query}"));
    assert!(explain("tenant:p:q", "key=a:mine").body.contains(r#"["answered_by","memory"]"#));
    assert_eq!(explain("tenant:p:q", "key=secret").status, 403);
    assert_eq!(explain("scraper:p", "key=a:mine").status, 403);
    for wrong in ["key=a&db=16", "key=%22a", "db=0"] {
        assert_eq!(explain(":admin", wrong).status, 400, "{wrong}");
    }
    client.ok("ACL SETUSER scraper off");
    assert_eq!(site.get_as("scraper:p", "/metrics").status, 401);
}

#[test]
fn a_key_of_a_source_is_explained_without_asking_it() {
    let mock = users();
    let site = Site::shielding(&mock);
    site.server.client().ok("MGET user:1 user:no");
    for (id, conclusion) in [
        ("1", "It is a copy, fresh for"),
        ("no", "Absent: a recent lookup found nothing"),
        ("2", "A read would ask the source"),
        ("toolong", "Absent: its id breaks"),
    ] {
        let page = site.get(&format!("/api/explain?key=user:{id}"));
        assert!(page.body.contains(conclusion), "{id}: {}", page.body);
    }
    assert_eq!(mock.paths().len(), 2);
}

#[test]
fn foreign_hosts_and_writes_are_refused() {
    let site = Site::start(Builder::seawall().args(&["--http-hosts", "cache.test"]));
    let status = |request, host| site.request(request, host, "").status;
    for host in ["localhost:1", "127.0.0.1", "[::1]:80", "Cache.Test:9121"] {
        assert_eq!(status("GET /", host), 200, "{host}");
    }
    for host in ["other.test", "localhost.other.test", "127.0.0.1.test", "a@localhost", ""] {
        let statuses = ["GET /", "GET /metrics", "GET /api/overview", "GET /healthz"];
        assert_eq!(statuses.map(|request| status(request, host)), [403, 403, 403, 200], "{host}");
    }
    assert_eq!((status("POST /", "localhost"), status("GET /x", "localhost")), (405, 404));
    assert!(site.get("/").head.contains("content-security-policy: default-src 'none';"));
}

#[test]
fn a_replica_that_refuses_stale_reads_is_alive_but_not_ready() {
    let site = Site::start(Builder::seawall().args(&["--replica-serve-stale-data", "no"]));
    let mut client = site.server.client();
    client.ok(&format!("REPLICAOF 127.0.0.1 {}", free_port()));
    wait_until("it is not ready", || site.get("/readyz").status == 503);
    assert_eq!((site.get("/healthz").status, site.metric("replication_link_up")), (200, 0.0));
    client.ok("REPLICAOF NO ONE");
    wait_until("it is ready", || site.get("/readyz").status == 200);
}
