//! TLS and logins, towards etcd and between nodes.

use std::{
    fs,
    io::{Read, Write},
    net::TcpStream,
    path::Path,
    process::Command,
    sync::Arc,
};

use rustls::{
    ClientConfig, ClientConnection, RootCertStore, StreamOwned,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};

use crate::support::{
    Builder, Certificates, Client, Cluster, Etcd, PATIENCE, Server, cluster_info, free_port,
    peer_program, project_file, tls_provider, wait_for, wait_until,
};

fn text(path: &Path) -> &str {
    path.to_str().unwrap()
}

/// Gives the user `cache` the cluster's keys and no others, and turns logins on.
fn require_login(etcd: &Etcd, options: &[&str]) {
    let etcdctl = peer_program("etcd", "etcdctl").unwrap();
    for line in [
        "user add root:root-secret",
        "user add cache:etcd-secret",
        "role add cache",
        "role grant-permission cache --prefix=true readwrite /seawall/default/",
        "user grant-role cache cache",
        "auth enable",
    ] {
        let mut command = Command::new(&etcdctl);
        command.args(["--endpoints", &etcd.url, "--dial-timeout=60s", "--command-timeout=60s"]);
        let output = command.args(options).args(line.split(' ')).output().unwrap();
        assert!(output.status.success(), "{line}: {output:?}");
    }
}

const LOGIN: &[&str] = &["--cluster-etcd-user", "cache", "--cluster-etcd-password", "etcd-secret"];

#[test]
fn etcd_over_https_with_a_client_certificate() {
    let certificates = Certificates::create();
    let Certificates { authority, server_cert, server_key, .. } = &certificates;
    let [authority, cert, key] = [authority, server_cert, server_key].map(|path| text(path));
    let served = ["--cert-file", cert, "--key-file", key, "--trusted-ca-file", authority];
    let served = [&served[..], &["--client-cert-auth", "--bcrypt-cost", "4"]].concat();
    let Some(etcd) = Etcd::start_with("https", &served) else { return };
    let mut cluster = Cluster::on(etcd, &["--cluster-etcd-ca-cert-file", authority]);
    let shown = ["--cluster-etcd-cert-file", cert, "--cluster-etcd-key-file", key];
    (0..2).for_each(|_| cluster.nodes.push(cluster.builder().args(&shown).start()));
    cluster.nodes[1].client().ok("SW.REBALANCE");

    let stranger = Certificates::create();
    let distrustful = ["--cluster-etcd-ca-cert-file", text(&stranger.authority)];
    for (args, complaint) in [
        (Vec::new(), "Waiting to join the cluster"),
        ([&shown[..], &distrustful].concat(), "invalid peer certificate"),
    ] {
        let node = cluster.builder().args(&args).spawn();
        wait_until(complaint, || node.log().contains(complaint));
    }
    assert_eq!(cluster_info(&mut cluster.nodes[0].client(), "known_nodes"), "2");

    // With logins on, etcd's gateway takes no certificate that has a common name.
    require_login(&cluster.etcd, &["--cacert", authority, "--cert", cert, "--key", key]);
    let log = cluster.builder().args(&shown).args(LOGIN).refused();
    assert!(log.contains("etcd refuses") && log.contains("CommonName"), "{log}");
}

#[test]
fn etcd_with_a_password_and_tokens_that_expire() {
    let options = ["--auth-token-ttl", "1", "--bcrypt-cost", "4", "--logger", "zap"];
    let Some(etcd) = Etcd::start_with("http", &options) else { return };
    require_login(&etcd, &[]);
    // Leases are renewed so rarely that no token is kept alive.
    let mut cluster = Cluster::on(etcd, &["--cluster-node-timeout", "600000"]);
    for (args, complaint) in [
        (
            &["--cluster-etcd-user", "cache", "--cluster-etcd-password", "bad-secret"][..],
            "password",
        ),
        (&[], "cluster-etcd-user"),
        (&[LOGIN, &["--cluster-name", "other"]].concat(), "permission denied"),
    ] {
        let log = cluster.builder().args(&["--loglevel", "debug"]).args(args).refused();
        assert!(log.contains("etcd refuses") && log.contains(complaint), "{log}");
        assert!(!log.contains("secret"), "{log}");
    }
    let expired = |etcd: &Etcd| etcd.process.log().matches("deleted a simple token").count();
    wait_until("the refused node's tokens have expired", || expired(&cluster.etcd) > 0);
    let before = expired(&cluster.etcd);
    let node = |cluster: &Cluster| cluster.builder().args(LOGIN).args(&["--loglevel", "debug"]);
    (0..2).for_each(|_| cluster.nodes.push(node(&cluster).start()));
    wait_until("their tokens have expired", || expired(&cluster.etcd) >= before + 2);
    cluster.nodes[0].client().ok("SW.REBALANCE");

    cluster.etcd.restart();
    let mut client = cluster.nodes[0].client();
    let drain = format!("SW.DRAIN {}", client.run("CLUSTER MYID").text());
    wait_until("a change is made again", || client.run(&drain) == "OK");
    cluster.agree();
    assert!(cluster.nodes.iter().all(|node| !node.log().contains("secret")));
}

trait Duplex: Read + Write {}
impl<S: Read + Write> Duplex for S {}

type Link = Client<Box<dyn Duplex>>;

fn socket_to(node: &Server) -> TcpStream {
    let socket = wait_for("it listens", || TcpStream::connect(node.addr()).ok());
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket
}

fn logged_in(node: &Server, login: &str) -> Link {
    let mut client = Link::over(Box::new(socket_to(node)));
    client.ok(login);
    client
}

/// Does all that makes nodes talk to each other, on two primaries and a replica.
fn exercise(configure: impl Fn(Builder) -> Builder, connect: impl Fn(&Server) -> Link) {
    let Some(etcd) = Etcd::start() else { return };
    let mut cluster = Cluster::on(etcd, &["--namespaces", "n.toml"]);
    let mut clients = [(); 3].map(|()| {
        let builder = cluster.builder().file("n.toml", "[[namespaces]]\nprefix = 'page:'");
        cluster.nodes.push(configure(builder).spawn());
        let mut client = connect(cluster.nodes.last().unwrap());
        wait_until("it is ready", || client.run("PING") == "PONG");
        client
    });
    let [first, second, replica] = &mut clients;
    first.ok("SET a moved");
    replica.ok(&format!("CLUSTER REPLICATE {}", second.run("CLUSTER MYID").text()));
    first.ok("SW.REBALANCE");
    let moved_to = |node: usize| format!("-MOVED 15495 {}", cluster.nodes[node].addr());
    first.check("GET a", &moved_to(1));
    second.check("APPEND a !", "6");
    replica.ok("READONLY");
    wait_until("the replica has it", || replica.run("GET a") == "moved!");
    let ranges = first.run("CLUSTER SLOTS");
    assert_eq!(ranges.items()[1].items()[2].items()[1], i64::from(cluster.nodes[1].port()));

    let mut subscribers: Vec<_> = cluster.nodes.iter().map(&connect).collect();
    subscribers.iter_mut().for_each(|it| _ = it.ok("SUBSCRIBE news"));
    first.ok("PUBLISH news hello");
    subscribers.iter_mut().for_each(|it| assert_eq!(it.read().items()[2], "hello"));
    ["SW.PURGE tag", "SW.INVALIDATE page:", "SW.WARM page: 1"].into_iter().for_each(|line| {
        let reply = first.run(line).to_string();
        assert!(!reply.contains("has not done it"), "{line}: {reply}");
    });

    wait_until("the replica may take over", || replica.run("CLUSTER FAILOVER") == "OK");
    wait_until("it has", || first.run("GET a").to_string() == moved_to(2));
    wait_until("the old primary follows", || replica.run("APPEND a ''") == 6);
    wait_until("and confirms", || replica.run("WAIT 1 100") == 1);
    clients.iter_mut().for_each(|client| client.check("ACL LOG", "[]"));
    assert!(cluster.nodes.iter().all(|node| !node.log().contains("secret")));
}

#[test]
fn nodes_that_share_requirepass() {
    exercise(|it| it.args(&["--requirepass", "secret"]), |node| logged_in(node, "AUTH secret"));
}

#[test]
fn nodes_that_log_in_with_just_the_rights_in_the_manual() {
    let manual = fs::read_to_string(project_file("docs/cluster.md")).unwrap();
    let is_login = |line: &&str| ["user ", "master"].iter().any(|it| line.starts_with(it));
    let users: Vec<_> = manual.lines().filter(is_login).collect();
    exercise(|it| it.config(users.join("\n")), |node| logged_in(node, "AUTH admin another-secret"));
}

fn over_tls(certificates: &Certificates, socket: TcpStream) -> Link {
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_file(&certificates.authority).unwrap()).unwrap();
    let chain = vec![CertificateDer::from_pem_file(&certificates.server_cert).unwrap()];
    let key = PrivateKeyDer::from_pem_file(&certificates.server_key).unwrap();
    let config = ClientConfig::builder_with_provider(tls_provider())
        .with_safe_default_protocol_versions()
        .and_then(|it| it.with_root_certificates(roots).with_client_auth_cert(chain, key));
    let session = ClientConnection::new(Arc::new(config.unwrap()), "127.0.0.1".try_into().unwrap());
    Link::over(Box::new(StreamOwned::new(session.unwrap(), socket)))
}

fn with_tls(builder: Builder, certificates: &Certificates, port: u16, tls_port: u16) -> Builder {
    builder
        .args(&["--port", &port.to_string(), "--tls-port", &tls_port.to_string()])
        .args(&["--tls-cluster", "yes", "--tls-ca-cert-file", text(&certificates.authority)])
        .args(&["--tls-cert-file", text(&certificates.server_cert)])
        .args(&["--tls-key-file", text(&certificates.server_key)])
}

#[test]
fn nodes_with_only_a_tls_port() {
    let certificates = Certificates::create();
    let configure = |builder: Builder| {
        let port = builder.port();
        with_tls(builder, &certificates, 0, port)
    };
    exercise(configure, |node| over_tls(&certificates, socket_to(node)));
}

#[test]
fn with_both_ports_a_client_is_sent_to_the_kind_that_it_uses() {
    let (certificates, Some(etcd)) = (Certificates::create(), Etcd::start()) else { return };
    let (mut cluster, tls_ports) = (Cluster::on(etcd, &[]), [free_port(), free_port()]);
    for tls_port in tls_ports {
        let builder = cluster.builder();
        let port = builder.port();
        cluster.nodes.push(with_tls(builder, &certificates, port, tls_port).start());
    }
    let mut plain = cluster.nodes[0].client();
    plain.ok("SW.REBALANCE");
    plain.check("GET a", &format!("-MOVED 15495 {}", cluster.nodes[1].addr()));
    over_tls(&certificates, TcpStream::connect(("127.0.0.1", tls_ports[0])).unwrap())
        .check("GET a", &format!("-MOVED 15495 127.0.0.1:{}", tls_ports[1]));
}
