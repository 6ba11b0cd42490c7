//! Namespaces with a `query` or a `where`, and how they follow the feed.

use std::{
    io::{self, Write},
    net::TcpStream,
};

use super::{advice::check_config, *};
use crate::support::{database::Engine, free_port};

on_each_engine!(
    a_query_takes_any_number_of_parameters_and_one_id_fails_no_other,
    a_change_reloads_the_copies_that_it_concerns_and_no_others,
    views_and_functions_are_followed_and_what_is_coarse_is_named,
);

/// The fields of a namespace whose copies last until a feed voids them. `$1` and the like in
/// `query` become `?` where the server wants that.
pub(super) fn lasting(engine: Engine, query: &str, fields: &str) -> String {
    let numbered = regex::Regex::new(r"\$\d").unwrap();
    let query = if engine.is_postgres() { query.into() } else { numbered.replace_all(query, "?") };
    format!(
        "query = \'\'\'{query}\'\'\' | fresh_for = '1h' | null_for = '1h' | audit = false | {fields}"
    )
}

/// Waits until each of `prefixes` has a live feed that has delivered every commit so far.
pub(super) fn sync(client: &mut Client, prefixes: &[&str]) {
    for prefix in prefixes {
        wait_until(&format!("{prefix} has a feed"), || {
            client.call(&["SW.EXPLAIN", &format!("{prefix}1")]).to_string().contains("feed live")
        });
    }
    wait_until("the feed has caught up", || !client.run("SW.SYNC").is_error("UNAVAILABLE"));
}

fn create_blog(database: &Database) {
    database.run(
        "CREATE TABLE authors (id int PRIMARY KEY, name varchar(40), email varchar(40), hidden int);
         CREATE TABLE posts (id int PRIMARY KEY, author int, title varchar(40));
         INSERT INTO authors VALUES (1, 'Ada', 'Ada@Example.com', 0), (2, 'Bo', 'bo@example.com', 0);
         INSERT INTO posts VALUES (1, 1, 'a'), (2, 1, 'b'), (3, 2, 'c'), (4, 3, 'd')",
    );
}

fn a_query_takes_any_number_of_parameters_and_one_id_fails_no_other(engine: Engine) {
    let Some(database) = Database::stock(engine) else { return };
    create_blog(&database);
    let page = "SELECT id, title FROM posts WHERE author = $1 ORDER BY id DESC LIMIT 1 OFFSET $2;";
    let list = "SELECT title FROM posts WHERE author = $1 ORDER BY id DESC -- newest first";
    let only = "SELECT (SELECT title FROM posts WHERE author = $1) AS title";
    let namespaces: [(_, &str); 4] = [
        ("page:", &lasting(engine, page, "")),
        ("list:", &lasting(engine, list, "shape = 'rows'")),
        ("only:", &lasting(engine, only, "value = 'title'")),
        ("total", &lasting(engine, "SELECT count(*) AS n FROM posts", "value = 'n'")),
    ];
    let (builder, http_port) =
        (builder(&database.url(), "timeout = '30s'", &namespaces), free_port());
    let server = builder.args(&["--http-port", &http_port.to_string()]).start();
    let mut client = server.client();
    client.check("MGET total totals page:1 page:1:x page:1:2", r#"["4", nil, nil, nil, nil]"#);
    assert_eq!(get(&mut client, "page:1:1"), r#"{"id":1,"title":"a"}"#);
    let lists = get_all(&mut client, "list:", 1..=300);
    assert_eq!(lists[0], r#"[{"title":"b"},{"title":"a"}]"#);
    assert_eq!(lists[2], r#"[{"title":"d"}]"#);
    assert!(lists[3..].iter().all(|list| *list == "[]"));
    let mut page = TcpStream::connect(("127.0.0.1", http_port)).unwrap();
    page.write_all(b"GET /metrics HTTP/1.0\r\nhost: localhost\r\n\r\n").unwrap();
    let metrics = io::read_to_string(page).unwrap();
    let line = metrics.lines().find(|it| it.contains("query_seconds_count{namespace=\"list:"));
    let round_trips: f64 = line.expect(&metrics).rsplit(' ').next().unwrap().parse().unwrap();
    assert!(round_trips < 200.0, "misses did not share round trips");

    let titles = get_all(&mut client, "only:", [2, 1, 3, 4].into_iter());
    assert!(titles[0] == "c" && titles[2] == "d" && titles[3].is_nil(), "{titles:?}");
    assert_error(&titles[1], "UNAVAILABLE", "more than");
}

fn a_change_reloads_the_copies_that_it_concerns_and_no_others(engine: Engine) {
    let Some(database) = Database::with_feed(engine) else { return };
    create_blog(&database);
    if engine.is_postgres() {
        database.run("ALTER TABLE authors REPLICA IDENTITY FULL");
    }
    let post =
        "SELECT a.name, p.author FROM posts p JOIN authors a ON a.id = p.author WHERE p.id = $1";
    let login = "SELECT name FROM authors WHERE lower(email) = lower($1)";
    let shown = "table = 'authors' | value = 'name' | where = 'authors.hidden = 0' | fresh_for = '1h' | audit = false";
    let server = shield(
        &database.url(),
        &[
            (
                "post:",
                &lasting(
                    engine,
                    post,
                    "value = 'name' | depends_on = ['posts.id', 'authors.id = author']",
                ),
            ),
            ("login:", &lasting(engine, login, "value = 'name' | depends_on = ['authors.email']")),
            ("shown:", shown),
        ],
    );
    let mut client = server.client();
    sync(&mut client, &["post:", "login:"]);
    await_feed(&mut client, "shown:");
    let read = "MGET post:1 post:2 post:3 post:4 login:ada@EXAMPLE.com login:Cy@x shown:1 shown:2";
    client.check(read, r#"["Ada", "Ada", "Bo", nil, "Ada", nil, "Ada", "Bo"]"#);
    // Each change to `authors` also reloads a post that was not found.
    for (change, loads, expected) in [
        (
            "INSERT INTO authors VALUES (3, 'Cy', 'cy@X', 0)",
            2,
            r#"["Ada", "Ada", "Bo", "Cy", "Ada", "Cy", "Ada", "Bo"]"#,
        ),
        (
            "UPDATE posts SET author = 2 WHERE id = 2",
            1,
            r#"["Ada", "Bo", "Bo", "Cy", "Ada", "Cy", "Ada", "Bo"]"#,
        ),
        (
            "UPDATE authors SET name = 'Al', hidden = 1 WHERE id = 1",
            3,
            r#"["Al", "Bo", "Bo", "Cy", "Al", "Cy", nil, "Bo"]"#,
        ),
        (
            "UPDATE authors SET email = 'x', hidden = 0 WHERE id = 1",
            3,
            r#"["Al", "Bo", "Bo", "Cy", nil, "Cy", "Al", "Bo"]"#,
        ),
    ] {
        let before = counter(&mut client, "source_loads");
        database.run(change);
        sync(&mut client, &[]);
        client.check(read, expected);
        assert_eq!(counter(&mut client, "source_loads") - before, loads, "{change}");
    }
    // A client's value has no tags, so no change to its author could void it.
    client.check("SET post:3 mine", "+OK");
    client.check("GET post:3", r#""Bo""#);
}

fn views_and_functions_are_followed_and_what_is_coarse_is_named(engine: Engine) {
    let Some(database) = Database::with_feed(engine) else { return };
    create_blog(&database);
    let body = "SELECT count(*) FROM authors";
    database.run(&match engine.is_postgres() {
        true => format!("CREATE FUNCTION census() RETURNS bigint STABLE AS '{body}' LANGUAGE sql"),
        false => format!(
            "CREATE FUNCTION census() RETURNS bigint READS SQL DATA RETURN ({body});
             GRANT SHOW VIEW, EXECUTE ON shop.* TO app@'%'"
        ),
    });
    database.run("CREATE VIEW names AS SELECT id, name FROM authors; CREATE VIEW outer_names AS SELECT * FROM names");
    let namespaces = [
        ("view:", "SELECT name AS posts FROM outer_names WHERE id = $1", "value = 'posts'"),
        ("census", "SELECT census() AS n", "value = 'n'"),
        ("first:", "SELECT title FROM posts WHERE author = $1", "depends_on = ['posts.author']"),
        ("clock:", "SELECT title, now() FROM posts WHERE id = $1", "depends_on = ['posts.id']"),
    ]
    .map(|(prefix, query, fields)| (prefix, lasting(engine, query, fields)));
    let namespaces = namespaces.each_ref().map(|(prefix, fields)| (*prefix, fields.as_str()));
    let said = check_config(&database.url(), &namespaces);
    for note in [
        "change to authors voids everything",
        "see into census()",
        "rows for the id \"1\"",
        "through now()",
    ] {
        assert_eq!(said.matches(note).count(), 1, "{note}: {said}");
    }
    assert_eq!(
        said.contains("lacks the old value of posts.author"),
        engine.is_postgres(),
        "{said}"
    );

    let server = shield(&database.url(), &namespaces);
    let mut client = server.client();
    for (change, expected) in [
        ("SELECT 1", r#"["Bo", "2", 1]"#),
        (
            "UPDATE posts SET author = 9 WHERE id = 3; DELETE FROM authors WHERE id = 2",
            r#"[nil, "1", 0]"#,
        ),
        ("CREATE OR REPLACE VIEW names AS SELECT id, title AS name FROM posts", r#"["b", "1", 0]"#),
        ("UPDATE posts SET title = 'new', author = 2", r#"["new", "1", 1]"#),
    ] {
        database.run(change);
        sync(&mut client, &["view:", "census", "first:"]);
        let replies =
            ["GET view:2", "GET census", "EXISTS first:2"].map(|it| client.run(it).to_string());
        assert_eq!(format!("[{}]", replies.join(", ")), expected, "{change}");
    }
}
