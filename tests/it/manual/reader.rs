//! Follows a page of the manual as a reader would, in an empty folder.
//!
//! | Block | What the reader does |
//! |---|---|
//! | `console` | Types each `$` line, and expects the output below it, in which `...` is anything |
//! | Any other whose first line is `# name.ext` | Saves it under that name |
//! | `conf`, or `toml` with namespaces, unnamed | Has `seawall --check-config` accept it |
//! | `yaml` | Has `promtool` accept it |
//! | `sql`, `ini` | Gives it to the database |
//!
//! Well-known ports are replaced by free ones. Rust blocks are doctests, and `sh` is not run.

use std::{collections::BTreeMap, env, fs, process::Command, time::Instant};

use regex::{Captures, Regex};
use tempfile::TempDir;

use crate::support::{
    Kind, PATIENCE, Process, database::Database, free_port, peer_program, project_file,
    system_program, wait_until,
};

/// Each fenced block of a page: its language and its text.
pub fn blocks(page: &str) -> Vec<(String, String)> {
    let text = fs::read_to_string(project_file(page)).unwrap();
    let fenced = Regex::new(r"(?ms)^```(\S*)\n(.*?)^```$").unwrap();
    fenced.captures_iter(&text).map(|block| (block[1].into(), block[2].into())).collect()
}

pub struct Reader<'a> {
    /// Dropped first, so that nothing writes to a folder that is being removed.
    servers: Vec<Process>,
    pub folder: TempDir,
    logs: TempDir,
    pub ports: BTreeMap<u16, u16>,
    pub variables: BTreeMap<String, String>,
    database: Option<&'a mut Database>,
}

impl<'a> Reader<'a> {
    /// `None`, after a loud skip, when a program that the pages use is not installed.
    pub fn new(database: Option<&'a mut Database>) -> Option<Self> {
        let programs = [
            Kind::Seawall.program()?,
            peer_program("redis", "redis-cli")?,
            peer_program("python", "python3")?,
            system_program("curl")?,
            peer_program("postgres15", "psql")?,
        ];
        let usual = env::var_os("PATH").unwrap_or_default();
        let folders = programs.iter().map(|program| program.parent().unwrap().to_owned());
        let path = env::join_paths(folders.chain(env::split_paths(&usual))).unwrap();
        let mut ports = BTreeMap::from([6379, 6380, 9121].map(|port| (port, free_port())));
        let mut variables = BTreeMap::from([("PATH".to_owned(), path.into_string().unwrap())]);
        if let Some(Database { port, .. }) = database.as_deref() {
            ports.insert(5432, *port);
            let login =
                [("PGHOST", "127.0.0.1"), ("PGUSER", "postgres"), ("PGPORT", &port.to_string())];
            variables.extend(login.map(|(name, value)| (name.into(), value.into())));
        }
        let [folder, logs] = [(); 2].map(|()| TempDir::new().unwrap());
        Some(Self { servers: Vec::new(), folder, logs, ports, variables, database })
    }

    pub fn follow(&mut self, page: &str) {
        blocks(page).iter().for_each(|(language, text)| self.follow_block(language, text));
    }

    pub fn follow_block(&mut self, language: &str, text: &str) {
        let text = &self.with_our_ports(text);
        let name =
            Regex::new(r"\A# (\w+\.\w+)\n").unwrap().captures(text).map(|it| it[1].to_owned());
        name.iter().for_each(|name| self.save(name, text));
        match (language, name) {
            ("console", _) => self.transcript(text),
            ("yaml", Some(name)) if system_program("promtool").is_some() => {
                self.save("alerts.yml", include_str!("../../../deploy/alerts.yml"));
                self.expect(&format!("promtool check config {name}"), "...");
            }
            ("conf", None) => {
                self.save("example.conf", text);
                self.expect("seawall example.conf --check-config", "The configuration is valid.");
            }
            ("toml", None) if text.contains("[[namespaces]]") => {
                self.save("example.toml", text);
                self.expect("seawall --namespaces example.toml --check-config", "...: ok...");
            }
            ("sql", _) => {
                self.database().run_each(text);
                if text.contains("ALTER SYSTEM") {
                    self.database().restart_with(&[]);
                }
            }
            ("ini", _) => {
                let settings: Vec<_> = text.lines().skip(1).map(|it| it.replace(' ', "")).collect();
                self.database().restart_with(&Vec::from_iter(settings.iter().map(String::as_str)));
            }
            (_, Some(_)) | ("toml" | "sh" | "text" | "rust" | "rust,no_run", None) => {}
            _ => panic!("no reader knows what to do with this `{language}` block:\n{text}"),
        }
    }

    fn database(&mut self) -> &mut Database {
        self.database.as_mut().expect("the page needs a database")
    }

    fn save(&self, name: &str, text: &str) {
        fs::write(self.folder.path().join(name), text).unwrap();
    }

    fn with_our_ports(&self, text: &str) -> String {
        let text = text.replace("@localhost/", "@localhost:5432/");
        let ours = |found: &Captures| {
            let port = found[0].parse().unwrap();
            self.ports.get(&port).unwrap_or(&port).to_string()
        };
        Regex::new(r"\b\d{4}\b").unwrap().replace_all(&text, ours).into_owned()
    }

    fn transcript(&mut self, text: &str) {
        for step in format!("\n{text}").split("\n$ ").skip(1) {
            let (line, output) = step.split_once('\n').unwrap_or((step, ""));
            let line = line.split("  #").next().unwrap().trim();
            if let Some(variable) = line.strip_prefix("export ") {
                let (name, value) = variable.split_once('=').unwrap();
                self.variables.insert(name.into(), value.into());
            } else if let Some(server) = line.strip_suffix(" &") {
                self.start_server(server);
            } else {
                self.expect(line, output);
            }
            if line.contains("SHUTDOWN") {
                self.servers.pop().unwrap().wait();
            }
        }
    }

    fn start_server(&mut self, line: &str) {
        let port = if line.contains("--port") {
            "".into()
        } else {
            format!("--port {}", self.ports[&6379])
        };
        let mut server = self.spawn(&format!("exec {line} {port} --bind 127.0.0.1"));
        wait_until(&format!("`{line}` is ready"), || {
            assert!(server.exited().is_none(), "`{line}` ended");
            server.log().contains("Ready to accept connections")
        });
        self.servers.push(server);
    }

    /// A person types slowly, so a question to a running server may be asked until it has caught up.
    pub fn expect(&self, line: &str, output: &str) {
        let pattern = regex::escape(output.trim()).replace(r"\.\.\.", ".*");
        let pattern = Regex::new(&format!(r"(?s)\A{pattern}\z")).unwrap();
        let is_question = Regex::new("^curl| (GET|INFO|SW.EXPLAIN) ").unwrap().is_match(line);
        let start = Instant::now();
        loop {
            let mut process = self.spawn(line);
            let (status, printed) = (process.wait(), process.log().replace('\r', ""));
            if status.success() && pattern.is_match(printed.trim()) {
                return;
            }
            let may_repeat = is_question && start.elapsed() < PATIENCE;
            assert!(may_repeat, "$ {line}\n{printed}\n{status}, and the manual has:\n{output}");
            std::thread::sleep(start.elapsed() / 4);
        }
    }

    fn spawn(&self, line: &str) -> Process {
        let port = self.ports[&6379];
        let script = format!(
            "redis-cli() {{ command redis-cli --no-raw -p {port} \"$@\"; }}
             redis-benchmark() {{ command redis-benchmark -p {port} \"$@\"; }}
             {line}"
        );
        let mut shell = Command::new("bash");
        shell.args(["-c", &script]).current_dir(&self.folder).envs(&self.variables);
        Process::spawn(shell, &self.logs.path().join(fastrand::u64(..).to_string()))
    }
}
