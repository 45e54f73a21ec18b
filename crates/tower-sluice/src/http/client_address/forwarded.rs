//! Reading the addresses that proxies append to a header.
//!
//! All of it is read from the right. The left is whatever the client sent, and a stray quote or
//! byte there must not change how the proxies' part is understood.

use std::net::{IpAddr, SocketAddr};

use http::{HeaderMap, HeaderName, header::FORWARDED};

/// The hops, from the nearest to the farthest. `None` stands for one that gives no address.
pub(super) fn nearest_first<'a>(
    headers: &'a HeaderMap,
    name: &'a HeaderName,
) -> impl Iterator<Item = Option<IpAddr>> {
    let lines = headers.get_all(name).iter().rev();
    let elements = lines.flat_map(|line| rsplit_unquoted(line.as_bytes(), b','));
    elements.filter(|element| !element.is_empty()).map(move |element| {
        address(if name == FORWARDED { for_parameter(element)? } else { element })
    })
}

/// Splits at each `separator` that is outside quotes, and trims the parts.
fn rsplit_unquoted(text: &[u8], separator: u8) -> impl Iterator<Item = &[u8]> {
    let mut is_quoted = false;
    let is_separator = move |&byte: &u8| {
        is_quoted ^= byte == b'"';
        byte == separator && !is_quoted
    };
    text.rsplit(is_separator).map(<[u8]>::trim_ascii)
}

/// The value of `for` in an element of RFC 7239.
fn for_parameter(element: &[u8]) -> Option<&[u8]> {
    // An escaped quote can't be told from a real one from the right. No address needs an escape.
    if element.contains(&b'\\') {
        return None;
    }
    let value = rsplit_unquoted(element, b';').find_map(|parameter| {
        let (name, value) = parameter.split_at_checked("for=".len())?;
        name.eq_ignore_ascii_case(b"for=").then_some(value)
    })?;
    Some(value.strip_prefix(b"\"").and_then(|it| it.strip_suffix(b"\"")).unwrap_or(value))
}

/// An address, bare or in brackets, or with a port.
fn address(text: &[u8]) -> Option<IpAddr> {
    let text = str::from_utf8(text).ok()?;
    let bare = text.strip_prefix('[').and_then(|it| it.strip_suffix(']')).unwrap_or(text);
    bare.parse().or_else(|_| text.parse().map(|socket: SocketAddr| socket.ip())).ok()
}
