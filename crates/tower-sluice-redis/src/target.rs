//! Where Redis is, and how to connect to it.

use std::time::Duration;

use redis::{
    AsyncConnectionConfig, Client, Cmd, ConnectionAddr, ConnectionInfo, ErrorKind, FromRedisValue,
    IntoConnectionInfo, RedisResult, TlsMode,
    aio::MultiplexedConnection,
    cluster::ClusterClient,
    cluster_async::ClusterConnection,
    cluster_routing::{RoutingInfo, SingleNodeRoutingInfo},
    from_redis_value,
    sentinel::{SentinelClient, SentinelClientBuilder, SentinelServerType},
};

/// What the user gave. It has credentials, so it is never printed.
#[derive(Clone)]
pub(crate) struct Address {
    pub(crate) urls: Vec<String>,
    pub(crate) kind: Kind,
    #[cfg(feature = "tls")]
    pub(crate) root_certificate: Option<Vec<u8>>,
}

#[derive(Clone)]
pub(crate) enum Kind {
    Single,
    Cluster,
    /// The URLs are the sentinels'. This one has the name of their service as its host.
    Sentinel {
        primary: String,
    },
}

pub(crate) enum Target {
    Single(Box<Client>),
    Cluster(Box<ClusterClient>),
    Sentinel(Address),
}

impl Target {
    pub(crate) fn new(address: Address, timeout: Duration) -> RedisResult<Self> {
        let nodes = address.nodes()?;
        #[cfg(feature = "tls")]
        if address.urls.iter().any(|url| is_tls(url))
            || matches!(&address.kind, Kind::Sentinel { primary } if is_tls(primary))
        {
            // rustls panics if a program has several providers and chose none. A choice stands.
            #[allow(deprecated, reason = "it lacks post-quantum algorithms, but builds anywhere")]
            let _ = rustls::crypto::ring::default_provider().install_default();
        }
        match (&address.kind, nodes.first().cloned()) {
            (Kind::Sentinel { primary }, _) => {
                address.sentinels(primary).map(drop).map(|()| Self::Sentinel(address))
            }
            (Kind::Single, Some(node)) => {
                #[cfg(feature = "tls")]
                if let Some(certificates) = address.certificates() {
                    return Ok(Self::Single(Client::build_with_tls(node, certificates)?.into()));
                }
                Ok(Self::Single(Client::open(node)?.into()))
            }
            _ => {
                let cluster = ClusterClient::builder(nodes)
                    .connection_timeout(timeout)
                    .response_timeout(timeout);
                #[cfg(feature = "tls")]
                let cluster =
                    address.certificates().into_iter().fold(cluster, |it, certs| it.certs(certs));
                Ok(Self::Cluster(cluster.build()?.into()))
            }
        }
    }

    pub(crate) async fn connect(&self) -> RedisResult<Link> {
        // Our own timeouts cover both.
        let config =
            AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
        let client = match self {
            Self::Single(client) => Client::clone(client),
            Self::Cluster(client) => return client.get_async_connection().await.map(Link::Cluster),
            Self::Sentinel(address) => address.find_primary().await?,
        };
        client.get_multiplexed_async_connection_with_config(&config).await.map(Link::Single)
    }
}

impl Address {
    fn nodes(&self) -> RedisResult<Vec<ConnectionInfo>> {
        self.urls.iter().map(|url| url.trim().into_connection_info()).collect()
    }

    #[cfg(feature = "tls")]
    fn certificates(&self) -> Option<redis::TlsCertificates> {
        let pem = self.root_certificate.clone()?;
        Some(redis::TlsCertificates { client_tls: None, root_cert: Some(pem) })
    }

    async fn find_primary(&self) -> RedisResult<Client> {
        let Kind::Sentinel { primary } = &self.kind else {
            unreachable!("only sentinels are asked")
        };
        self.sentinels(primary)?.async_get_client().await
    }

    fn sentinels(&self, primary: &str) -> RedisResult<SentinelClient> {
        let (nodes, primary) = (self.nodes()?, primary.trim().into_connection_info()?);
        let invalid = (ErrorKind::InvalidClientConfig, "no sentinel, or no name of a service");
        let (service, is_primary_tls) = match primary.addr() {
            ConnectionAddr::Tcp(host, _) => (host, false),
            ConnectionAddr::TcpTls { host, .. } => (host, true),
            _ => return Err(invalid.into()),
        };
        let (sentinel, redis) =
            (nodes.first().ok_or(invalid)?.redis_settings(), primary.redis_settings());
        let addresses = nodes.iter().map(|node| node.addr().clone());
        let mut it = SentinelClientBuilder::new(addresses, service, SentinelServerType::Master)?
            .set_client_to_redis_db(redis.db());
        it =
            redis.username().into_iter().fold(it, |it, name| it.set_client_to_redis_username(name));
        it =
            redis.password().into_iter().fold(it, |it, word| it.set_client_to_redis_password(word));
        it = sentinel
            .username()
            .into_iter()
            .fold(it, |it, name| it.set_client_to_sentinel_username(name));
        it = sentinel
            .password()
            .into_iter()
            .fold(it, |it, word| it.set_client_to_sentinel_password(word));
        if is_primary_tls {
            it = it.set_client_to_redis_tls_mode(TlsMode::Secure);
        }
        #[cfg(feature = "tls")]
        if let Some(certificates) = self.certificates() {
            if self.urls.iter().any(|url| is_tls(url)) {
                it = it.set_client_to_sentinel_certificates(certificates.clone());
            }
            it = it.set_client_to_redis_certificates(certificates);
        }
        it.build()
    }
}

#[cfg(feature = "tls")]
fn is_tls(url: &str) -> bool {
    url.trim()
        .into_connection_info()
        .is_ok_and(|it| matches!(it.addr(), ConnectionAddr::TcpTls { .. }))
}

#[derive(Clone)]
pub(crate) enum Link {
    Single(MultiplexedConnection),
    Cluster(ClusterConnection),
}

impl Link {
    pub(crate) async fn query<T: FromRedisValue>(&mut self, command: &Cmd) -> RedisResult<T> {
        match self {
            Self::Single(link) => command.query_async(link).await,
            Self::Cluster(link) => command.query_async(link).await,
        }
    }

    /// In a cluster, sends `command` to the node at `address`.
    pub(crate) async fn query_at<T: FromRedisValue>(
        &mut self,
        address: &str,
        command: Cmd,
    ) -> RedisResult<T> {
        let Self::Cluster(link) = self else { return self.query(&command).await };
        let node = address.rsplit_once(':').and_then(|(host, port)| {
            Some(SingleNodeRoutingInfo::ByAddress { host: host.into(), port: port.parse().ok()? })
        });
        let node = node.ok_or((ErrorKind::Client, "a node's address has no port"))?;
        Ok(from_redis_value(link.route_command(command, RoutingInfo::SingleNode(node)).await?)?)
    }
}
