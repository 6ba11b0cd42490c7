//! The manual's examples, run as they are printed.

#[expect(dead_code, reason = "its `main` takes a fixed port")]
#[path = "../../../examples/axum_service.rs"]
mod axum_service;
mod reader;

use std::{fs, path::Path};

use regex::Regex;

use crate::support::{
    Certificates,
    database::{Database, Engine, PASSWORD},
    http_mock::HttpMock,
    project_file,
};
use reader::{Reader, blocks};

/// These follow the PostgreSQL guide, and use its database.
const NEED_POSTGRES: [&str; 2] = ["README.md", "docs/namespaces.md"];
/// Each of these has a test of its own.
const NEED_MORE: [&str; 3] = ["docs/shield-postgres.md", "docs/sources.md", "docs/library.md"];

fn pages() -> Vec<String> {
    let names = fs::read_dir(project_file("docs")).unwrap().map(|it| it.unwrap().file_name());
    let docs = names.map(|name| format!("docs/{}", name.display()));
    let top = ["README.md", "DESIGN.md", "CHANGELOG.md"].map(String::from);
    docs.filter(|page| page.ends_with(".md")).chain(top).collect()
}

#[test]
fn pages_that_need_no_database_work_as_printed() {
    let certificates = Certificates::create();
    let needs_nothing =
        |page: &&String| ![&NEED_POSTGRES[..], &NEED_MORE].concat().contains(&&***page);
    for page in pages().iter().filter(needs_nothing) {
        let Some(mut reader) = Reader::new(None) else { return };
        if page == "docs/security.md" {
            let Certificates { authority, server_cert, server_key, .. } = &certificates;
            for file in [authority, server_cert, server_key] {
                fs::copy(file, reader.folder.path().join(file.file_name().unwrap())).unwrap();
            }
        }
        reader.follow(page);
    }
}

#[test]
fn the_postgres_guide_and_the_pages_that_build_on_it_work_as_printed() {
    let Some(mut database) = Database::stock(Engine::Postgres) else { return };
    let Some(mut reader) = Reader::new(Some(&mut database)) else { return };
    reader.expect("dropdb --force shop && dropuser app", "");
    reader.follow("docs/shield-postgres.md");
    let mut variables = { reader }.variables;
    variables.insert("API_TOKEN".into(), "token".into());

    let api = HttpMock::new(|_| (200, String::new()));
    let mut sources = blocks("docs/sources.md");
    sources.retain(|(language, _)| language == "toml");
    for page in NEED_POSTGRES.map(blocks).into_iter().chain([sources]) {
        let mut reader = Reader::new(Some(&mut database)).unwrap();
        reader.variables.clone_from(&variables);
        reader.ports.insert(8080, api.port);
        page.iter().for_each(|(language, text)| reader.follow_block(language, text));
    }
}

#[test]
fn the_settings_for_mariadb_give_a_change_feed() {
    let Some(mut database) = Database::stock(Engine::MariaDb) else { return };
    database.run("CREATE TABLE users (id bigint PRIMARY KEY)");
    let namespaces = format!(
        "[sources.shop]\nurl = '{}'\ntimeout = '30s'\n\
         [[namespaces]]\nprefix = 'user:'\nsource = 'shop'\ntable = 'users'",
        database.url()
    );
    let Some(mut reader) = Reader::new(Some(&mut database)) else { return };
    reader.variables.insert("SHOP_PASSWORD".into(), PASSWORD.into());
    fs::write(reader.folder.path().join("n.toml"), namespaces).unwrap();
    let check = "seawall --namespaces n.toml --check-config";
    reader.expect(check, "...with no change feed...");
    for (language, text) in blocks("docs/sources.md").iter().filter(|(it, _)| it != "toml") {
        reader.follow_block(language, text);
    }
    reader.expect(check, "...with a change feed...");
}

#[test]
fn the_axum_service_is_the_example_and_answers_as_printed() {
    let example = include_str!("../../../examples/axum_service.rs").split_once("\n\n").unwrap().1;
    assert!(blocks("docs/library.md").iter().any(|(_, text)| text == example));

    let Some(mut reader) = Reader::new(None) else { return };
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let cache = runtime.block_on(seawall::Cache::in_memory()).unwrap();
    let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
    reader.ports.insert(3000, listener.local_addr().unwrap().port());
    runtime.spawn(axum::serve(listener, axum_service::app(cache)).into_future());
    reader.follow("docs/library.md");
}

/// As GitHub names the headings of a page.
fn anchors(page: &Path) -> Vec<String> {
    let text = fs::read_to_string(page).unwrap().to_lowercase();
    let headings = text.lines().filter_map(|line| Some(line.strip_prefix('#')?.split_once(' ')?.1));
    let is_dropped = |letter: char| !letter.is_alphanumeric() && !"-_".contains(letter);
    headings.map(|heading| heading.replace(' ', "-").replace(is_dropped, "")).collect()
}

#[test]
fn every_link_leads_somewhere() {
    let link = Regex::new(r"\]\(([^):#]*)#?([^):]*)\)").unwrap();
    for page in pages().iter().map(|page| project_file(page)) {
        let text = fs::read_to_string(&page).unwrap();
        for (whole, [file, anchor]) in link.captures_iter(&text).map(|found| found.extract()) {
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let is_there = target.exists()
                && (anchor.is_empty() || anchors(&target).iter().any(|it| it == anchor));
            assert!(is_there, "{} has {whole}", page.display());
        }
    }
}
