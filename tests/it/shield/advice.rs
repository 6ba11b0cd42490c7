//! What `--check-config` and `seawall init` tell a person to do.

use super::*;
use crate::support::database::Engine;

on_engines!([on_version_15: Postgres, on_version_18: Postgres18], [
    the_script_brings_every_feed_and_never_makes_a_write_fail,
]);
on_each_engine!(init_prints_a_file_that_works_and_leaves_out_secrets);

/// What the program prints, if it succeeds.
pub(super) fn printed(builder: Builder) -> String {
    let mut program = builder.spawn();
    assert!(program.wait().success(), "{}", program.log());
    program.log()
}

pub(super) fn check_config(url: &str, namespaces: &[(&str, &str)]) -> String {
    printed(builder(url, "timeout = '30s'", namespaces).args(&["--check-config"]))
}

fn the_script_brings_every_feed_and_never_makes_a_write_fail(engine: Engine) {
    let Some(mut database) = Database::stock(engine) else { return };
    let columns = "id int PRIMARY KEY, badge int NOT NULL, code int NOT NULL, v int";
    let stored = "twice int GENERATED ALWAYS AS (v * 2) STORED";
    let computed = if engine == Engine::Postgres18 {
        stored.replace("STORED", "VIRTUAL")
    } else {
        stored.into()
    };
    database.run(&format!(
        "CREATE TABLE plain ({columns}); CREATE TABLE heap (id int, badge int, code int, v int);
         CREATE TABLE stored ({columns}, {stored}); CREATE TABLE computed ({columns}, {computed});
         CREATE TABLE listed ({columns}); CREATE TABLE hopeless ({columns});
         CREATE PUBLICATION theirs FOR TABLE listed (id, badge, code), hopeless (id)"
    ));
    let tables = ["plain", "heap", "stored", "computed", "listed", "hopeless"];
    tables
        .iter()
        .for_each(|table| _ = database.run(&format!("INSERT INTO {table} VALUES (1, 1, 1, 1)")));
    let by_badge =
        tables.map(|table| (format!("{table}:"), format!("table = '{table}' | key = 'badge'")));
    let mut namespaces: Vec<_> =
        by_badge.iter().map(|(prefix, it)| (prefix.as_str(), it.as_str())).collect();
    namespaces.extend([("code:", "table = 'listed' | key = 'code'"), ("id:", "table = 'plain'")]);

    let said = check_config(&database.url(), &namespaces);
    assert_eq!(said.matches("CREATE PUBLICATION").count(), 1, "{said}");
    for line in said.lines().filter(|line| line.ends_with(';')) {
        database.run(line);
        tables.iter().for_each(|table| _ = database.run(&format!("UPDATE {table} SET v = v + 1")));
    }
    database.restart_with(&[]);
    let said = check_config(&database.url(), &namespaces);
    assert_eq!(said.matches("ok, with a change feed").count(), namespaces.len() - 1, "{said}");
    assert!(
        said.contains("hopeless is published with a column list") && !said.contains("-- For"),
        "{said}"
    );
}

fn init_prints_a_file_that_works_and_leaves_out_secrets(engine: Engine) {
    let Some(mut database) = Database::stock(engine) else { return };
    database.run(
        "CREATE TABLE users (id int PRIMARY KEY, name text, password_hash text);
         INSERT INTO users VALUES (1, 'Ada', 'x'); CREATE TABLE heap (id int);
         CREATE TABLE pairs (a int, b int, PRIMARY KEY (a, b))",
    );
    let url = database.url().replace("${SHOP_PASSWORD}", "hunter2%2F%40%23%3F%25%3A");
    let init = |tables: &[&str]| {
        let output = std::process::Command::new(env!("CARGO_BIN_EXE_seawall"))
            .args(["init", &url])
            .args(tables)
            .output();
        let output = output.unwrap();
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
    };
    let file = init(&[]);
    assert!(
        file.contains("suggest secrets: password_hash") && file.contains("heap is left out"),
        "{file}"
    );
    assert!(!file.contains("hunter2") && !init(&["pairs"]).contains("users"));
    assert!(init(&["usres"]).contains("usres"));

    file.lines().filter(|line| line.ends_with(';')).for_each(|line| _ = database.run(&line[1..]));
    database.restart_with_feed_settings();
    let builder = Builder::seawall().env("DB_PASSWORD", PASSWORD).file("n.toml", file);
    let server = builder.args(&["--namespaces", "n.toml"]).start();
    await_feed(&mut server.client(), "users:");
    await_feed(&mut server.client(), "pairs:1:");
    await_value(&mut server.client(), "users:1", r#""{\"id\":1,\"name\":\"Ada\"}""#);
}
