//! The fleet's Redis, and the names of its keys.

use std::{
    fmt::{self, Write},
    sync::Arc,
    time::Duration,
};

use tower_sluice::InvalidSetting;

use crate::{
    FleetBucket, FleetStore,
    connection::Connection,
    target::{Address, Kind, Target},
};

/// The version of the keys' layout.
const LAYOUT: &str = "v1";

/// A Redis that processes share. Its clones, buckets and stores all use one connection on each runtime,
/// which is made when it is first needed and again after a failure.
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
        Builder::new([url], Kind::Single)
    }

    /// For a Redis Cluster, by the URLs of one or more of its nodes.
    pub fn cluster_builder(urls: impl IntoIterator<Item = impl Into<String>>) -> Builder {
        Builder::new(urls, Kind::Cluster)
    }

    /// For a primary that Sentinel watches. `primary` is a URL with the name of the service in place
    /// of the host, and with the primary's credentials and database.
    ///
    /// ```
    /// let sentinels = ["redis://10.0.0.1:26379", "redis://10.0.0.2:26379"];
    /// let fleet = tower_sluice_redis::Fleet::sentinel_builder(sentinels, "redis://:password@mymaster/0");
    /// # fleet.build().unwrap();
    /// ```
    pub fn sentinel_builder(
        sentinels: impl IntoIterator<Item = impl Into<String>>,
        primary: impl Into<String>,
    ) -> Builder {
        Builder::new(sentinels, Kind::Sentinel { primary: primary.into() })
    }

    /// A store for a warm-up's `.store(..)`. Layers with the same name share one warm-up.
    pub fn store(&self) -> FleetStore {
        FleetStore::new(self.clone())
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
    address: Address,
    prefix: String,
    timeout: Duration,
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
    fn new(urls: impl IntoIterator<Item = impl Into<String>>, kind: Kind) -> Self {
        let address = Address {
            urls: urls.into_iter().map(Into::into).collect(),
            kind,
            #[cfg(feature = "tls")]
            root_certificate: None,
        };
        Self { address, prefix: "sluice".into(), timeout: Duration::from_secs(1) }
    }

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
    pub fn root_certificate(mut self, pem: impl Into<Vec<u8>>) -> Self {
        self.address.root_certificate = Some(pem.into());
        self
    }

    /// Checks the settings. It doesn't connect, and works outside a runtime.
    ///
    /// For TLS it makes *ring* the process's rustls provider, unless you have installed one before.
    ///
    /// # Errors
    ///
    /// A URL, the prefix or the timeout is invalid. The error never shows a URL.
    pub fn build(self) -> Result<Fleet, InvalidSetting> {
        if self.prefix.is_empty() {
            return Err(InvalidSetting::new("prefix", self.prefix, "at least one character long"));
        }
        if !(Duration::from_millis(1)..=Duration::from_secs(60)).contains(&self.timeout) {
            return Err(InvalidSetting::new("timeout", self.timeout, "from 1 ms to 60 s"));
        }
        // Neither the URL nor the reason is shown, since either could have a password in it.
        let target = Target::new(self.address, self.timeout).map_err(|_| {
            let allowed = "like redis://host:6379, or with the feature `tls` rediss://, which a root \
                           certificate (PEM) needs; a cluster or sentinels need one or more, with the same credentials";
            InvalidSetting::new("url", format_args!("not usable"), allowed)
        })?;
        Ok(Fleet {
            connection: Arc::new(Connection::new(target, self.timeout)),
            prefix: self.prefix.into(),
        })
    }
}
