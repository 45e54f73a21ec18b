//! A small SMTP server on loopback. It stands in for a relay, and delivers nothing.

use std::{io, net::SocketAddr};

use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
};

pub struct Relay {
    pub address: SocketAddr,
}

impl Relay {
    /// It defers all mail to `throttled_domain`, as a provider does that distrusts a new address.
    pub async fn start(throttled_domain: Option<&'static str>) -> io::Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let address = listener.local_addr()?;
        tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                tokio::spawn(converse(socket, throttled_domain));
            }
        });
        Ok(Self { address })
    }
}

async fn converse(mut socket: TcpStream, throttled_domain: Option<&str>) -> io::Result<()> {
    let (reader, mut writer) = socket.split();
    let (mut lines, mut is_in_message) = (BufReader::new(reader).lines(), false);
    writer.write_all(b"220 ready\r\n").await?;
    while let Some(line) = lines.next_line().await? {
        let reply = match line.split(' ').next().unwrap_or_default() {
            _ if is_in_message && line != "." => continue,
            "DATA" => "354 go on\r\n",
            "RCPT" if throttled_domain.is_some_and(|it| line.contains(it)) => {
                "451 4.7.0 try again later\r\n"
            }
            "RCPT" if line.contains(".invalid") => "550 5.1.1 no such mailbox\r\n",
            "QUIT" => return writer.write_all(b"221 bye\r\n").await,
            _ => "250 ok\r\n",
        };
        is_in_message = reply.starts_with("354");
        writer.write_all(reply.as_bytes()).await?;
    }
    Ok(())
}
