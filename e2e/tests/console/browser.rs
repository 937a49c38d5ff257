//! Chromium, driven through WebDriver.

use std::{
    net::SocketAddr,
    path::Path,
    process::{Command, Stdio},
};

use base64::{Engine as _, prelude::BASE64_STANDARD};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::Child,
    time::timeout,
};

use crate::support::{Client, Edit, PATIENCE, eventually, post};

const MISSING: &str = "these tests need Chromium: apt-get install chromium chromium-driver";

/// WebDriver's name for an element's id.
const ELEMENT: &str = "element-6066-11e4-a52e-4f735466cecf";

pub(super) const TAB: &str = "\u{e004}";
pub(super) const ENTER: &str = "\u{e007}";

pub(super) struct Browser {
    driver: Child,
    client: Client,
    session: String,
    _home: TempDir,
}

impl Browser {
    /// It runs no page's scripts, and reaches only loopback.
    pub(super) async fn start() -> Self {
        let home = tempfile::tempdir().unwrap();
        let mut driver = tokio::process::Command::new("chromedriver");
        driver.arg("--port=0").env("TMPDIR", home.path()).process_group(0);
        let mut driver =
            driver.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().expect(MISSING);
        let mut lines = BufReader::new(driver.stdout.take().unwrap()).lines();
        let port = loop {
            let line = timeout(PATIENCE, lines.next_line()).await.unwrap().unwrap().expect(MISSING);
            if let Some((_, port)) = line.split_once("successfully on port ") {
                break port.trim_end_matches('.').parse().unwrap();
            }
        };
        tokio::spawn(async move { while let Ok(Some(_)) = lines.next_line().await {} });
        let client = Client::http1(SocketAddr::from(([127, 0, 0, 1], port)));
        let mut browser = Self { driver, client, session: "/session".into(), _home: home };
        let options = json!({
            "args": [
                "--headless", "--no-sandbox", "--disable-gpu", "--disable-dev-shm-usage", "--hide-scrollbars",
                "--disable-background-networking", "--disable-component-update", "--no-proxy-server",
                "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
            ],
            "prefs": {"profile.managed_default_content_settings.javascript": 2},
        });
        let capabilities =
            json!({"capabilities": {"alwaysMatch": {"goog:chromeOptions": options}}});
        let session = browser.call("POST", "", capabilities).await;
        let session = session.unwrap_or_else(|error| panic!("{MISSING}\n{error}"));
        browser.session = format!("/session/{}", session["sessionId"].as_str().unwrap());
        browser
    }

    async fn call(&self, method: &str, path: &str, body: Value) -> Result<Value, Value> {
        let body = if body.is_null() { String::new() } else { body.to_string() };
        let request = post(&format!("{}{path}", self.session), body).by(method);
        let answer = self.client.send(request).await;
        let value = answer.json()["value"].take();
        if answer.status == 200 { Ok(value) } else { Err(value) }
    }

    async fn post(&self, path: &str, body: Value) -> Value {
        self.call("POST", path, body)
            .await
            .unwrap_or_else(|error| panic!("{path}: {}", error["message"]))
    }

    async fn devtools(&self, command: &str, params: Value) -> Value {
        self.post("/goog/cdp/execute", json!({"cmd": command, "params": params})).await
    }

    pub(super) async fn open(&self, url: &str) {
        self.post("/url", json!({"url": url})).await;
    }

    /// The path of each element that matches.
    pub(super) async fn all(&self, xpath: &str) -> Vec<String> {
        let found = self.post("/elements", json!({"using": "xpath", "value": xpath})).await;
        let path = |element: &Value| format!("/element/{}", element[ELEMENT].as_str().unwrap());
        found.as_array().unwrap().iter().map(path).collect()
    }

    async fn first(&self, xpath: &str) -> String {
        self.all(xpath)
            .await
            .into_iter()
            .next()
            .unwrap_or_else(|| panic!("the page has no {xpath}"))
    }

    /// Does something that leads to another page, and waits for that page.
    pub(super) async fn leave_by(&self, action: impl Future<Output = ()>) {
        let old = self.first("//body").await;
        action.await;
        let is_new = async || self.all("//body").await.into_iter().find(|body| *body != old);
        eventually("the next page", is_new).await;
    }

    /// Clicks the first link or button that has `text`.
    pub(super) async fn click(&self, text: &str) {
        let element = self.first(&format!("(//a | //button)[contains(., '{text}')]")).await;
        self.leave_by(async { _ = self.post(&format!("{element}/click"), json!({})).await }).await;
    }

    pub(super) async fn fill(&self, name: &str, text: &str) {
        let element = self.first(&format!("//*[@name='{name}'][not(@type='hidden')]")).await;
        self.post(&format!("{element}/clear"), json!({})).await;
        self.post(&format!("{element}/value"), json!({"text": text})).await;
    }

    /// Presses keys, wherever the focus is.
    pub(super) async fn press(&self, keys: &str) {
        let stroke = |key| ["keyDown", "keyUp"].map(|kind| json!({"type": kind, "value": key}));
        let strokes: Value = keys.chars().flat_map(stroke).collect();
        self.post(
            "/actions",
            json!({"actions": [{"type": "key", "id": "keys", "actions": strokes}]}),
        )
        .await;
    }

    pub(super) async fn get(&self, xpath: &str, what: &str) -> Value {
        let path = format!("{}/{what}", self.first(xpath).await);
        self.call("GET", &path, Value::Null).await.unwrap()
    }

    pub(super) async fn sees(&self, words: &str) {
        let text = self.get("//body", "text").await;
        assert!(text.as_str().unwrap().contains(words), "{words:?} is not in {text}");
    }

    pub(super) async fn emulate(&self, width: u32, scheme: &str) {
        let screen =
            json!({"width": width, "height": 400, "deviceScaleFactor": 1, "mobile": false});
        self.devtools("Emulation.setDeviceMetricsOverride", screen).await;
        let media = json!({"features": [{"name": "prefers-color-scheme", "value": scheme}]});
        self.devtools("Emulation.setEmulatedMedia", media).await;
    }

    /// The whole page's `x`, `y`, `width` and `height`.
    pub(super) async fn extent(&self) -> Value {
        self.devtools("Page.getLayoutMetrics", json!({})).await["cssContentSize"].take()
    }

    pub(super) async fn save_screenshot(&self, path: &Path) {
        let mut clip = self.extent().await;
        clip["scale"] = 1.into();
        let params = json!({"captureBeyondViewport": true, "clip": clip});
        let image = self.devtools("Page.captureScreenshot", params).await;
        std::fs::write(path, BASE64_STANDARD.decode(image["data"].as_str().unwrap()).unwrap())
            .unwrap();
    }
}

/// The driver leads a process group, which the browser is in.
impl Drop for Browser {
    fn drop(&mut self) {
        if let Some(group) = self.driver.id() {
            _ = Command::new("sh").args(["-c", &format!("kill -KILL -{group}")]).status();
        }
    }
}
