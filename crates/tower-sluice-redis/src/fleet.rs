//! The fleet's Redis, and the names of its keys.

use std::{
    fmt::{self, Write},
    sync::Arc,
    time::Duration,
};

use redis::{Client, ConnectionInfo, IntoConnectionInfo, cluster::ClusterClient};
use tower_sluice::InvalidSetting;

use crate::{
    FleetBucket, FleetStore,
    connection::{Connection, Target},
};

/// The version of the keys' layout.
const LAYOUT: &str = "v1";

/// A Redis that processes share. Its clones, buckets and stores all use one connection, which is
/// made when it is first needed and again after a failure.
#[derive(Clone)]
pub struct Fleet {
    pub(crate) connection: Arc<Connection>,
    prefix: Arc<str>,
}

impl fmt::Debug for Fleet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Fleet").field("prefix", &self.prefix).finish_non_exhaustive()
    }
}

impl Fleet {
    /// For one server: `redis://[[user]:password@]host[:port][/db]`, or `rediss://` for TLS.
    pub fn builder(url: impl Into<String>) -> Builder {
        Builder { is_cluster: false, ..Self::cluster_builder([url]) }
    }

    /// For a Redis Cluster, by the URLs of one or more of its nodes.
    pub fn cluster_builder(urls: impl IntoIterator<Item = impl Into<String>>) -> Builder {
        Builder {
            urls: urls.into_iter().map(Into::into).collect(),
            is_cluster: true,
            prefix: "sluice".into(),
            timeout: Duration::from_secs(1),
            #[cfg(feature = "tls")]
            root_certificate: None,
        }
    }

    /// A store for a warm-up's `.store(..)`. Layers with the same name share one warm-up.
    pub fn store(&self) -> FleetStore {
        FleetStore { fleet: self.clone() }
    }

    /// A source for a bucket's `.slot_source(..)`. Buckets with the same `name` share one rate.
    pub fn bucket(&self, name: impl Into<String>) -> FleetBucket {
        FleetBucket::new(self.clone(), name.into())
    }

    /// Users' text is escaped, so it has no colon to collide by and no brace to choose a slot by.
    pub(crate) fn key(&self, kind: &str, name: &str, key: Option<&str>) -> String {
        let mut text = format!("{}:{LAYOUT}:{kind}", self.prefix);
        for part in [name].into_iter().chain(key) {
            text.push(':');
            for byte in part.bytes() {
                match byte {
                    b'-' | b'_' | b'.' | b'0'..=b'9' | b'a'..=b'z' | b'A'..=b'Z' => {
                        text.push(byte.into())
                    }
                    _ => drop(write!(text, "%{byte:02X}")),
                }
            }
        }
        text
    }
}

/// Builds a [`Fleet`].
#[derive(Clone)]
#[must_use]
pub struct Builder {
    urls: Vec<String>,
    is_cluster: bool,
    prefix: String,
    timeout: Duration,
    #[cfg(feature = "tls")]
    root_certificate: Option<Vec<u8>>,
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder")
            .field("prefix", &self.prefix)
            .field("timeout", &self.timeout)
            .finish_non_exhaustive()
    }
}

impl Builder {
    /// What every key starts with. Default: `sluice`.
    pub fn prefix(self, prefix: impl Into<String>) -> Self {
        Self { prefix: prefix.into(), ..self }
    }

    /// The longest that any call may take, connecting included. Default: 1 s.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Trusts this PEM certificate for TLS, in place of the system's.
    #[cfg(feature = "tls")]
    pub fn root_certificate(self, pem: impl Into<Vec<u8>>) -> Self {
        Self { root_certificate: Some(pem.into()), ..self }
    }

    /// Checks the settings. It doesn't connect, and works outside a runtime.
    ///
    /// For TLS it makes *ring* the process's rustls provider, unless you have installed one before.
    pub fn build(self) -> Result<Fleet, InvalidSetting> {
        if self.prefix.is_empty() {
            return Err(InvalidSetting::new("prefix", self.prefix, "at least one character long"));
        }
        if !(Duration::from_millis(1)..=Duration::from_secs(60)).contains(&self.timeout) {
            return Err(InvalidSetting::new("timeout", self.timeout, "from 1 ms to 60 s"));
        }
        // Neither the URL nor the reason is shown, since either could have a password in it.
        let target = self.target().map_err(|_| {
            let allowed = "like redis://host:6379, or with the feature `tls` rediss://, which a root \
                           certificate (PEM) needs; a cluster needs one or more, with the same credentials";
            InvalidSetting::new("url", format_args!("not usable"), allowed)
        })?;
        Ok(Fleet {
            connection: Arc::new(Connection::new(target, self.timeout)),
            prefix: self.prefix.into(),
        })
    }

    fn target(&self) -> redis::RedisResult<Target> {
        let nodes = self.urls.iter().map(|url| url.trim().into_connection_info());
        let nodes: Vec<ConnectionInfo> = nodes.collect::<Result<_, _>>()?;
        let cluster = ClusterClient::builder(nodes.clone())
            .connection_timeout(self.timeout)
            .response_timeout(self.timeout);
        let single = nodes.first().filter(|_| !self.is_cluster).cloned();

        #[cfg(feature = "tls")]
        {
            if nodes.iter().any(|it| matches!(it.addr(), redis::ConnectionAddr::TcpTls { .. })) {
                // rustls panics if a program has several providers and chose none. A choice stands.
                #[allow(
                    deprecated,
                    reason = "it lacks post-quantum algorithms, but builds anywhere"
                )]
                let _ = rustls::crypto::ring::default_provider().install_default();
            }
            if let Some(pem) = self.root_certificate.clone() {
                let certs = redis::TlsCertificates { client_tls: None, root_cert: Some(pem) };
                return Ok(match single {
                    Some(node) => Target::Single(Client::build_with_tls(node, certs)?.into()),
                    None => Target::Cluster(cluster.certs(certs).build()?.into()),
                });
            }
        }
        Ok(match single {
            Some(node) => Target::Single(Client::open(node)?.into()),
            None => Target::Cluster(cluster.build()?.into()),
        })
    }
}
