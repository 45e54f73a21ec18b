//! A Redis on loopback, and a proxy that puts it at a distance.

use std::{io, net::SocketAddr, process::Stdio, time::Duration};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{
        TcpListener, TcpStream,
        tcp::{OwnedReadHalf, OwnedWriteHalf},
    },
    process::{Child, Command},
    sync::mpsc,
    time::{Instant, sleep, sleep_until},
};
use tower::BoxError;

pub struct Redis {
    address: SocketAddr,
    _process: Child,
}

impl Redis {
    pub async fn start() -> Result<Self, BoxError> {
        let address = TcpListener::bind("127.0.0.1:0").await?.local_addr()?;
        let mut command = Command::new("redis-server");
        command.args(["--bind", "127.0.0.1", "--save", "", "--port", &address.port().to_string()]);
        let process = command.stdout(Stdio::null()).kill_on_drop(true).spawn();
        let mut process = process.map_err(|error| format!("can't start redis-server: {error}"))?;
        while TcpStream::connect(address).await.is_err() {
            if process.try_wait()?.is_some() {
                return Err("redis-server has exited".into());
            }
            sleep(Duration::from_millis(20)).await;
        }
        Ok(Self { address, _process: process })
    }

    /// A URL by which each call takes `round_trip` longer.
    pub async fn url(&self, round_trip: Duration) -> io::Result<String> {
        if round_trip.is_zero() {
            return Ok(format!("redis://{}", self.address));
        }
        let (listener, server) = (TcpListener::bind("127.0.0.1:0").await?, self.address);
        let url = format!("redis://{}", listener.local_addr()?);
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                let server = TcpStream::connect(server).await?;
                [&client, &server].into_iter().try_for_each(|socket| socket.set_nodelay(true))?;
                let ((from_client, to_client), (from_server, to_server)) =
                    (client.into_split(), server.into_split());
                tokio::spawn(forward(from_client, to_server, round_trip / 2));
                tokio::spawn(forward(from_server, to_client, round_trip / 2));
            }
            io::Result::Ok(())
        });
        Ok(url)
    }

    /// How many scripts it has run.
    pub async fn calls(&self) -> Result<u64, BoxError> {
        let (mut socket, mut text) = (TcpStream::connect(self.address).await?, String::new());
        socket.write_all(b"INFO commandstats\r\nQUIT\r\n").await?;
        socket.read_to_string(&mut text).await?;
        let calls = |line: &str| {
            line.strip_prefix("cmdstat_evalsha:calls=")?.split(',').next()?.parse().ok()
        };
        Ok(text.lines().find_map(calls).unwrap_or(0))
    }
}

async fn forward(
    mut from: OwnedReadHalf,
    mut to: OwnedWriteHalf,
    delay: Duration,
) -> io::Result<()> {
    let (sender, mut in_transit) = mpsc::unbounded_channel::<(Instant, Vec<u8>)>();
    tokio::spawn(async move {
        while let Some((due, bytes)) = in_transit.recv().await {
            sleep_until(due).await;
            to.write_all(&bytes).await?;
        }
        io::Result::Ok(())
    });
    loop {
        let mut bytes = Vec::with_capacity(2_048);
        if from.read_buf(&mut bytes).await? == 0
            || sender.send((Instant::now() + delay, bytes)).is_err()
        {
            return Ok(());
        }
    }
}
