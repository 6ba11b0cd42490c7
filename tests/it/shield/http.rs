//! HTTP sources.

use super::*;
use crate::support::{Certificates, http_mock::HttpMock};

#[test]
fn an_id_stays_one_segment_of_the_path() {
    let mock = HttpMock::new(|path| (200, path.into()));
    let url = format!("{}/v1/?key=k", mock.url());
    let headers = "headers.authorization = 'Bearer ${SHOP_PASSWORD}' | timeout = '30s'";
    let server = builder(&url, headers, &[("user:", "path = '/users/{id}?full=1'")]).start();
    let mut client = server.client();
    client.check("MGET user: user:. user:..", "[nil, nil, nil]");
    assert!(get(&mut client, &format!("user:{}", "x".repeat(3000))).is_nil());
    assert_eq!(mock.paths(), [""; 0]);
    for (id, segment) in
        [("a-b_c.d", "a-b_c.d"), ("../x?y#z", "..%2Fx%3Fy%23z"), ("%2e\r\né", "%252e%0D%0A%C3%A9")]
    {
        let path = format!("/v1/users/{segment}?key=k&full=1");
        assert_eq!(get(&mut client, &format!("user:{id}")), path.as_str());
    }
    assert!(mock.last_headers().contains(&format!("authorization: Bearer {PASSWORD}\r\n")));
}

#[test]
fn only_200_is_a_value_and_only_404_and_410_are_absent() {
    let mock = HttpMock::new(|path| (path[1..4].parse().unwrap(), String::new()));
    let url = format!("{}?key=hunter2", mock.url());
    let server =
        builder(&url, "breaker_failures = 1 | timeout = '30s'", &[("is:", "path = '{id}'")])
            .start();
    let mut client = server.client();
    client.check("MGET is:200 is:404 is:410", r#"["", nil, nil]"#);
    for status in ["204", "302", "401", "429", "500"] {
        assert_error(&get(&mut client, &format!("is:{status}")), "UNAVAILABLE is:", status);
    }
    assert_eq!(mock.count("/elsewhere"), 0);
    assert!(!server.log().contains("hunter2"));
}

#[test]
fn members_of_a_json_answer_can_be_picked() {
    let mock =
        HttpMock::new(|_| (200, r#"{"name":"\u00e9","price":1.50,"tags":[1],"none":null}"#.into()));
    let namespaces = [
        ("name:", "path = '/{id}' | value = 'name'"),
        ("hash:", "path = '/{id}' | shape = 'hash'"),
    ];
    let server = shield(&mock.url(), &namespaces);
    assert_eq!(get(&mut server.client(), "name:1"), "é");
    server.client().check("HMGET hash:1 price tags none", r#"["1.50", "[1]", nil]"#);
}

#[test]
fn json_commands_read_rows_and_cannot_change_them() {
    let mock = HttpMock::new(|path| match path {
        "/1" => (200, r#"{ "name": "Ada", "price": 1.50, "tags": ["a"] }"#.into()),
        "/text" => (200, "not JSON".into()),
        "/broken" => (500, String::new()),
        _ => (404, String::new()),
    });
    let namespaces = [
        ("user:", r#"path = '/{id}' | fallback = '{"name":"nobody"}'"#),
        ("hash:", "path = '/{id}' | shape = 'hash'"),
    ];
    let server = shield(&mock.url(), &namespaces);
    let mut client = server.client();
    client.check("JSON.GET user:1 $.price", r#""[1.50]""#);
    client.check("JSON.ARRLEN user:1 $.tags", "[1]");
    assert_eq!(mock.count("/1"), 1);
    client.check("JSON.MGET user:2 hash:1 user:text .name", r#"[nil, "\"Ada\"", nil]"#);
    client.check("JSON.STRLEN user:broken .name", "6");
    assert!(client.run("JSON.NUMINCRBY user:1 $.price 1").is_error("ERR"));
    client.check("JSON.GET user:1 $.price", r#""[1.50]""#);
}

#[test]
fn a_list_of_ids_feeds_the_filter_and_a_wrong_one_denies_nothing() {
    let mock = HttpMock::new(|path| match path {
        "/array" => (200, r#"[1, "b"]"#.into()),
        "/lines" => (200, "\u{feff}1\r\nb\r\n".into()),
        "/object" => (200, r#"{"ids": [1, "b"]}"#.into()),
        _ => (200, "row".into()),
    });
    let fields =
        |list| format!("path = '/rows/{{id}}' | keys = '/{list}' | filter_sync = 'rescan'");
    let [array, lines, object] = ["array", "lines", "object"].map(fields);
    let server =
        shield(&mock.url(), &[("array:", &array), ("lines:", &lines), ("object:", &object)]);
    let mut client = server.client();
    await_feed(&mut client, "array:");
    await_feed(&mut client, "lines:");
    await_log(&server, "must be a JSON array");
    assert_eq!(client.run("EXISTS array:1 array:b lines:1 lines:b object:1 object:b"), 6);
}

#[test]
fn https_is_verified() {
    let certificates = Certificates::create();
    let mock = HttpMock::with_tls(&certificates);
    let url = mock.url().replace("http", "https");
    let answer = |fields: &str| {
        get(&mut builder(&url, fields, &[("a:", "path = '/{id}'")]).start().client(), "a:1")
    };
    assert_error(&answer("timeout = '30s'"), "UNAVAILABLE", "tls_ca_file");
    assert_eq!(
        answer(&format!("timeout = '30s' | tls_ca_file = '{}'", certificates.authority.display())),
        "/1"
    );
}

#[test]
fn a_compressed_body_is_decoded_within_its_limit() {
    let gzip = |content: &[u8]| {
        let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        std::io::Write::write_all(&mut encoder, content).unwrap();
        encoder.finish().unwrap()
    };
    let (small, vast) = (gzip(b"plain"), gzip(&[0; 1 << 20]).repeat(65));
    let mock = HttpMock::with_headers(move |path, _| match path {
        "/small" => (200, "content-encoding: GZIP".into(), small.clone()),
        "/vast" => (200, "content-encoding: gzip".into(), vast.clone()),
        "/cut" => (200, "content-encoding: gzip".into(), small[..12].into()),
        _ => (200, "content-encoding: br".into(), b"?".into()),
    });
    let server = shield(&mock.url(), &[("a:", "path = '/{id}'")]);
    let mut client = server.client();
    for (id, cause) in [("vast", "over 64 MB"), ("cut", "cannot decode"), ("other", "br")] {
        assert_error(&get(&mut client, &format!("a:{id}")), "UNAVAILABLE", cause);
    }
    client.check("GET a:small", r#""plain""#);
}

#[test]
fn an_answer_is_kept_only_as_its_headers_allow_and_is_refreshed_conditionally() {
    let mock = HttpMock::with_headers(|path, request| match &path[1..] {
        "tagged" if request.contains("if-none-match: \"1\"") => (304, String::new(), Vec::new()),
        "tagged" => (200, "etag: \"1\"\ncache-control: no-cache".into(), b"body".into()),
        directive => (200, format!("cache-control: {directive}"), b"body".into()),
    });
    let server = shield(&mock.url(), &[("a:", "path = '/{id}'")]);
    let mut client = server.client();
    for (id, requests) in [("public", 1), ("no-store", 3), ("private", 3), ("tagged", 3)] {
        (0..3).for_each(|_| client.check(&format!("GET a:{id}"), r#""body""#));
        assert_eq!(mock.count(&format!("/{id}")), requests, "{id}");
    }
    assert!(mock.last_headers().contains("if-none-match"));
}

#[test]
fn a_list_of_ids_is_read_to_its_last_page_on_its_own_server() {
    let other = HttpMock::new(|_| (200, "[2]".into()));
    let elsewhere = format!("link: <{}/2>; rel=next", other.url());
    let mock = HttpMock::with_headers(move |path, _| match path {
        "/paged?key=k" => (200, r#"link: <?page=2>; rel="next""#.into(), b"[1]".into()),
        "/paged?page=2&key=k" => (200, String::new(), b"[2]".into()),
        "/leaving?key=k" => (200, elsewhere.clone(), b"[1]".into()),
        "/endless?key=k" => (200, "link: <>; rel=next".into(), b"[1]".into()),
        _ => (200, String::new(), b"row".into()),
    });
    let fields =
        |list| format!("path = '/rows/{{id}}' | keys = '/{list}' | filter_sync = 'rescan'");
    let [paged, leaving, endless] = ["paged", "leaving", "endless"].map(fields);
    let namespaces = [("paged:", &*paged), ("leaving:", &leaving), ("endless:", &endless)];
    let server = shield(&format!("{}?key=k", mock.url()), &namespaces);
    await_feed(&mut server.client(), "paged:");
    await_log(&server, "at another server");
    await_log(&server, "have no end");
    assert_eq!(server.client().run("EXISTS paged:1 paged:2 leaving:2 endless:2"), 4);
    assert_eq!(other.paths(), [""; 0]);
}
