//! A real nginx on loopback, with `limit_req` in front of another server.

use std::{
    net::{TcpListener, TcpStream},
    process::{Child, Command},
    thread::sleep,
    time::Duration,
};

use http::Uri;
use tempfile::TempDir;
use tower::BoxError;

pub struct Nginx {
    pub uri: Uri,
    process: Child,
    _directory: TempDir,
}

impl Nginx {
    /// Allows 1,000 requests a second. `options` are those of its `limit_req`.
    pub fn start(options: &str, upstream: &Uri) -> Result<Self, BoxError> {
        let address = TcpListener::bind("127.0.0.1:0")?.local_addr()?;
        let upstream = upstream.authority().ok_or("the upstream has no address")?;
        let directory = tempfile::tempdir()?;
        let config = directory.path().join("nginx.conf");
        let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
            .map(|name| format!("{name}_temp_path {name};"))
            .concat();
        std::fs::write(
            &config,
            format!(
                "daemon off; master_process off; pid nginx.pid; error_log stderr crit;
                events {{ worker_connections 2048; }}
                http {{
                    access_log off; keepalive_requests 1000000; {temporary}
                    limit_req_zone $binary_remote_addr zone=all:1m rate=1000r/s;
                    limit_req_status 429;
                    upstream app {{ server {upstream}; keepalive 512; }}
                    server {{
                        listen {address};
                        location / {{
                            limit_req zone=all {options};
                            proxy_pass http://app;
                            proxy_http_version 1.1;
                            proxy_set_header Connection \"\";
                        }}
                    }}
                }}"
            ),
        )?;
        let mut command = Command::new("nginx");
        command.args(["-e", "stderr", "-p"]).arg(directory.path()).arg("-c").arg(config);
        let process =
            command.spawn().map_err(|error| format!("can't run nginx from PATH: {error}"))?;
        let nginx =
            Self { uri: format!("http://{address}/").parse()?, process, _directory: directory };
        for _ in 0..100 {
            if TcpStream::connect(address).is_ok() {
                return Ok(nginx);
            }
            sleep(Duration::from_millis(50));
        }
        Err("nginx did not start".into())
    }
}

impl Drop for Nginx {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
