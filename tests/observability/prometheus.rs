//! A real Prometheus on loopback, with our alert rules.

use std::{
    fs::{self, File},
    process::{Child, Command},
};

use axum::{Router, routing::get};
use http_body_util::BodyExt;
use reqwest::Url;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::net::TcpListener;
use tower::BoxError;

use crate::callers::client;

pub struct Prometheus {
    process: Child,
    directory: TempDir,
}

impl Prometheus {
    /// Serves what `render` returns, and starts a Prometheus that scrapes it.
    pub async fn scraping(
        render: impl Fn() -> String + Clone + Send + Sync + 'static,
    ) -> Result<Self, BoxError> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let target = listener.local_addr()?.to_string();
        let app = Router::new().route("/metrics", get(move || std::future::ready(render())));
        tokio::spawn(axum::serve(listener, app).into_future());

        let config = json!({
            "global": { "scrape_interval": "1s", "evaluation_interval": "1s" },
            "rule_files": [fs::canonicalize("monitoring/alerts.yml")?],
            "scrape_configs": [{ "job_name": "demo", "static_configs": [{ "targets": [target] }] }],
        });
        let directory = tempfile::tempdir()?;
        fs::write(directory.path().join("config.yml"), config.to_string())?;
        let process = Command::new("prometheus")
            .args(["--config.file=config.yml", "--storage.tsdb.path=data"])
            .arg("--web.listen-address=127.0.0.1:0")
            .current_dir(&directory)
            .stderr(File::create(directory.path().join("log"))?)
            .spawn()?;
        Ok(Self { process, directory })
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.directory.path().join("log")).unwrap()
    }

    pub async fn has_scraped(&self) -> bool {
        self.query("up == 1").await.is_ok_and(|series| !series.is_empty())
    }

    /// The series that `query` returns now.
    pub async fn query(&self, query: &str) -> Result<Vec<Value>, BoxError> {
        Ok(serde_json::from_value(self.get("query", &[("query", query)]).await?["result"].take())?)
    }

    /// The data in an answer of the HTTP API.
    pub async fn get(&self, path: &str, parameters: &[(&str, &str)]) -> Result<Value, BoxError> {
        let port = self.port().ok_or("Prometheus isn't listening")?;
        let url = format!("http://127.0.0.1:{port}/api/v1/{path}");
        let url = Url::parse_with_params(&url, parameters)?;
        let body = client().get(url.as_str().parse()?).await?.into_body().collect().await?;
        let mut answer: Value = serde_json::from_slice(&body.to_bytes())?;
        if answer["status"] != "success" {
            return Err(format!("{path} {parameters:?}: {answer}").into());
        }
        Ok(answer["data"].take())
    }

    /// Prometheus picks a free port, and tells it only in its log.
    fn port(&self) -> Option<u16> {
        let log = self.log();
        let line = log.split_inclusive('\n').find(|line| line.contains("Listening on"))?;
        line.split_once("address=127.0.0.1:")?.1.split_once(char::is_whitespace)?.0.parse().ok()
    }
}

impl Drop for Prometheus {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
