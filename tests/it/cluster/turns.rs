//! A source whose bound is smaller than the number of nodes.

use std::{thread, time::Duration};

use crate::support::{Cluster, Etcd, http_mock::HttpMock};

#[test]
fn three_nodes_keep_to_two_queries_at_once() {
    let Some(etcd) = Etcd::start() else { return };
    let source = HttpMock::new(|path| {
        thread::sleep(Duration::from_millis(10));
        (200, path.into())
    });
    let namespaces = format!(
        "[sources.api]\nurl = \"{}\"\nmax_concurrency = 2\ntimeout = \"60s\"\n\
         [[namespaces]]\nprefix = \"page:\"\nsource = \"api\"\npath = \"/{{id}}\"\n",
        source.url()
    );
    let mut cluster = Cluster::on(etcd, &["--namespaces", "ns.toml"]);
    cluster.nodes =
        (0..3).map(|_| cluster.builder().file("ns.toml", &namespaces).start()).collect();
    cluster.nodes[0].client().ok("SW.REBALANCE");
    cluster.agree();
    let served = |mut client: crate::support::Client| {
        let replies = client.pipeline((0..150).map(|id| ["GET".into(), format!("page:{id}")]));
        replies.iter().filter(|reply| !reply.is_error("")).count()
    };
    let readers: Vec<_> = cluster
        .nodes
        .iter()
        .map(|node| node.client())
        .map(|it| thread::spawn(move || served(it)))
        .collect();
    assert_eq!(readers.into_iter().map(|it| it.join().unwrap()).sum::<usize>(), 150);
    assert!(source.most_at_once() <= 2, "{}", source.most_at_once());
}
