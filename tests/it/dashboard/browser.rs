//! Drives Chromium through its debugging pipe.

use std::{
    fs,
    io::{BufRead, BufReader, Write},
    os::{fd::OwnedFd, unix::net::UnixStream},
    path::Path,
    process::Command,
    time::Instant,
};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value as Json, json};
use tempfile::TempDir;

use crate::support::{PATIENCE, Process, system_program};

/// It reaches nothing but loopback.
const OPTIONS: &str = "--headless --hide-scrollbars --disable-gpu --disable-quic --no-first-run --disable-sync \
    --disable-background-networking --disable-component-update --disable-dev-shm-usage --remote-debugging-pipe";

pub struct Browser {
    pipe: BufReader<UnixStream>,
    session: Json,
    calls: u64,
    /// Exceptions, and breaches of the page's security policy.
    pub faults: Vec<String>,
    _process: Process,
    _profile: TempDir,
}

impl Browser {
    /// `None`, after a loud skip, without Chromium.
    pub fn start() -> Option<Self> {
        let (chromium, profile) = (system_program("chromium")?, TempDir::new().unwrap());
        let (ours, theirs) = UnixStream::pair().unwrap();
        ours.set_read_timeout(Some(PATIENCE)).unwrap();
        let mut command = Command::new("sh");
        command.args(["-c", r#"exec "$0" "$@" 3<&0 4<&0"#]).arg(chromium).args(OPTIONS.split(' '));
        command.args(rustix::process::geteuid().is_root().then_some("--no-sandbox"));
        command.arg("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1");
        command.arg(format!("--user-data-dir={}", profile.path().display()));
        let log = profile.path().join("chromium.log");
        let mut browser = Self {
            pipe: BufReader::new(ours),
            session: Json::Null,
            calls: 0,
            faults: Vec::new(),
            _process: Process::spawn_with_input(command, OwnedFd::from(theirs), &log),
            _profile: profile,
        };
        let target = browser.call("Target.createTarget", json!({ "url": "about:blank" }));
        let attach = json!({ "targetId": target["targetId"], "flatten": true });
        browser.session = browser.call("Target.attachToTarget", attach)["sessionId"].clone();
        ["Runtime.enable", "Log.enable"].into_iter().for_each(|it| _ = browser.call(it, json!({})));
        browser.resize(1280);
        Some(browser)
    }

    pub fn call(&mut self, method: &str, params: Json) -> Json {
        self.calls += 1;
        let mut request = json!({ "id": self.calls, "method": method, "params": params });
        if !self.session.is_null() {
            request["sessionId"] = self.session.clone();
        }
        self.pipe.get_mut().write_all(format!("{request}\0").as_bytes()).unwrap();
        loop {
            let mut message = Vec::new();
            self.pipe.read_until(0, &mut message).unwrap();
            let message: Json = serde_json::from_slice(&message[..message.len() - 1]).unwrap();
            if message["id"] == self.calls {
                assert!(message["error"].is_null(), "{method}: {message}");
                return message["result"].clone();
            } else if message["method"] == "Runtime.exceptionThrown"
                || message["params"]["entry"]["source"] == "security"
            {
                self.faults.push(message.to_string());
            }
        }
    }

    pub fn open(&mut self, url: &str) {
        self.call("Page.navigate", json!({ "url": url }));
    }

    pub fn resize(&mut self, width: u32) {
        let screen =
            json!({ "width": width, "height": 900, "deviceScaleFactor": 1, "mobile": false });
        self.call("Emulation.setDeviceMetricsOverride", screen);
    }

    pub fn run(&mut self, script: &str) -> Json {
        let outcome =
            self.call("Runtime.evaluate", json!({ "expression": script, "returnByValue": true }));
        assert!(outcome["exceptionDetails"].is_null(), "{script}: {outcome}");
        outcome["result"]["value"].clone()
    }

    /// What a reader sees in the element.
    pub fn text(&mut self, selector: &str) -> String {
        let text = self.run(&format!("document.querySelector({selector:?})?.innerText ?? ''"));
        text.as_str().unwrap().into()
    }

    /// Repeats `traffic` until the element shows `words`, and gives all its text.
    #[track_caller]
    pub fn await_text(&mut self, selector: &str, words: &str, mut traffic: impl FnMut()) -> String {
        let start = Instant::now();
        loop {
            traffic();
            let text = self.text(selector);
            if text.contains(words) {
                return text;
            }
            assert!(
                start.elapsed() < PATIENCE,
                "no {words:?} in {selector}: {text}\n{:?}",
                self.faults
            );
            std::thread::sleep(std::time::Duration::from_millis(200));
        }
    }

    /// Saves a picture of the whole page, if `SEAWALL_SCREENSHOTS` names a folder.
    pub fn screenshot(&mut self, name: &str) {
        let Some(folder) = std::env::var_os("SEAWALL_SCREENSHOTS") else { return };
        let mut clip = self.call("Page.getLayoutMetrics", json!({}))["cssContentSize"].clone();
        clip["scale"] = 1.into();
        let picture = self
            .call("Page.captureScreenshot", json!({ "captureBeyondViewport": true, "clip": clip }));
        let png = BASE64_STANDARD.decode(picture["data"].as_str().unwrap()).unwrap();
        fs::write(Path::new(&folder).join(name).with_extension("png"), png).unwrap();
    }
}
