//! The address of a server's client, as a key or a tenant.

mod forwarded;

use std::{
    fmt,
    net::{IpAddr, Ipv6Addr, SocketAddr},
    sync::{Arc, Once},
};

use http::{Extensions, HeaderName, Request};
use ipnet::IpNet;

use crate::{InvalidSetting, macros::debug_fields};

/// One subscriber usually has all the IPv6 addresses that share this many leading bits.
const IPV6_PREFIX_BITS: u32 = 64;

/// Finds out which client a request is from, for a builder's `key` or `fair_by`.
///
/// By default that is the peer of the connection, and no header counts. Behind a proxy, name it
/// with [`trust_proxies`](Self::trust_proxies), or all its clients are taken for one.
///
/// ```
/// use std::time::Duration;
/// use tower_sluice::{LeakyBucketLayer, http::ClientAddress};
///
/// let client = ClientAddress::new().trust_proxies("x-forwarded-for", ["10.0.0.0/8"])?;
/// let per_client = LeakyBucketLayer::builder()
///     .rate(20, Duration::from_secs(1))
///     .key(move |request: &http::Request<String>| client.of(request))
///     .build()?;
/// # Ok::<(), tower_sluice::InvalidSetting>(())
/// ```
///
/// The peer is a `SocketAddr` in the request's extensions. With the feature `axum` it may also be
/// the `ConnectInfo<SocketAddr>` that `into_make_service_with_connect_info` puts there. For any
/// other server, see [`peer`](Self::peer).
#[derive(Clone)]
pub struct ClientAddress {
    peer: fn(&Extensions) -> Option<SocketAddr>,
    proxies: Option<(HeaderName, Vec<IpNet>)>,
    warn_of_no_peer: Arc<Once>,
}

debug_fields!(ClientAddress { proxies });

impl Default for ClientAddress {
    fn default() -> Self {
        Self::new()
    }
}

impl ClientAddress {
    /// Goes by the peer of the connection.
    pub fn new() -> Self {
        Self { peer: usual_peer, proxies: None, warn_of_no_peer: Arc::new(Once::new()) }
    }

    /// Says where the server keeps the peer's address. For tonic, that is
    /// `|extensions| extensions.get::<TcpConnectInfo>()?.remote_addr()`.
    #[must_use]
    pub fn peer(self, peer: fn(&Extensions) -> Option<SocketAddr>) -> Self {
        Self { peer, ..self }
    }

    /// Believes `header` as far as it was written by `proxies`: addresses such as `10.1.2.3`, or
    /// networks such as `10.0.0.0/8`. It replaces any earlier call.
    ///
    /// The header is `forwarded`, or one that lists addresses, such as `x-forwarded-for` or
    /// `x-real-ip`. Each of the proxies must set it or append to it. It is read from its end, up to
    /// the first address that is not a proxy's, so what a client has put there itself never counts.
    ///
    /// # Errors
    ///
    /// If `header` is not a header's name, or one of `proxies` is not an address or a network.
    pub fn trust_proxies(
        self,
        header: impl AsRef<str>,
        proxies: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Self, InvalidSetting> {
        let header = header.as_ref();
        let header = HeaderName::try_from(header)
            .map_err(|_| InvalidSetting::new("header", header, "the name of a header"))?;
        let networks = proxies.into_iter().map(|proxy| parse_network(proxy.as_ref()));
        Ok(Self { proxies: Some((header, networks.collect::<Result<_, _>>()?)), ..self })
    }

    /// The client that sent `request`. All requests with no known peer count as one client, and
    /// the first is logged.
    pub fn of<B>(&self, request: &Request<B>) -> ClientKey {
        let Some(peer) = (self.peer)(request.extensions()) else {
            self.warn_of_no_peer.call_once(|| {
                tracing::warn!(
                    "a request has no peer address, so all such requests share one limit; with \
                     axum, turn on the feature `axum` and serve the router with \
                     `into_make_service_with_connect_info::<SocketAddr>()`"
                );
            });
            return ClientKey(None);
        };
        let mut client = peer.ip().to_canonical();
        if let Some((header, proxies)) = &self.proxies {
            let mut hops = forwarded::nearest_first(request.headers(), header);
            while proxies.iter().any(|proxy| proxy.contains(&client))
                && let Some(Some(hop)) = hops.next()
            {
                client = hop.to_canonical();
            }
        }
        ClientKey::from(client)
    }
}

fn usual_peer(extensions: &Extensions) -> Option<SocketAddr> {
    #[cfg(feature = "axum")]
    if let Some(axum::extract::ConnectInfo(peer)) = extensions.get() {
        return Some(*peer);
    }
    extensions.get().copied()
}

fn parse_network(text: &str) -> Result<IpNet, InvalidSetting> {
    let address = text.trim().parse::<IpAddr>().map(|address| address.to_canonical().into());
    address.or_else(|_| text.trim().parse()).map_err(|_| {
        InvalidSetting::new("proxies", text, "an IP address, or a network such as 10.0.0.0/8")
    })
}

/// A client, from [`ClientAddress`]. It displays as `192.0.2.7`, `2001:db8:0:1::/64` or `unknown`.
///
/// IPv6 addresses count by their /64, since a client can pick any address in that.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ClientKey(Option<IpAddr>);

impl From<IpAddr> for ClientKey {
    fn from(address: IpAddr) -> Self {
        Self(Some(match address.to_canonical() {
            IpAddr::V6(address) => {
                Ipv6Addr::from_bits(address.to_bits() & !(u128::MAX >> IPV6_PREFIX_BITS)).into()
            }
            address => address,
        }))
    }
}

impl fmt::Display for ClientKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Some(IpAddr::V4(address)) => write!(f, "{address}"),
            Some(IpAddr::V6(network)) => write!(f, "{network}/{IPV6_PREFIX_BITS}"),
            None => f.write_str("unknown"),
        }
    }
}
