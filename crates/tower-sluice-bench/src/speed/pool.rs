//! What a call through a warm-up's pool costs, with few members and with many.

use tokio::time::Instant;
use tower::{BoxError, Layer, Service, ServiceExt};
use tower_sluice::{WarmupRoutingLayer, warmup::Member};

use super::{backend, median, print_header, runtime};

const SIZES: [usize; 2] = [10, 1_000];
const ROUNDS: usize = 21;
const CALLS: u32 = 100_000;

/// Members on the default plan, of which `warm_tenths` have finished it.
fn pool(
    size: usize,
    warm_tenths: usize,
) -> Result<impl Service<(), Error = BoxError> + use<>, BoxError> {
    let layer = WarmupRoutingLayer::builder().pool([]).build()?;
    for index in 0..size {
        let member = layer.add_member(Member::new(format!("ip-{index}"), backend()))?;
        if index % 10 < warm_tenths {
            member.finish();
        }
    }
    Ok(layer.layer(backend()))
}

async fn time(client: &mut impl Service<(), Error = BoxError>) -> Result<f64, BoxError> {
    let start = Instant::now();
    for _ in 0..CALLS {
        client.ready().await?.call(()).await?;
    }
    Ok(start.elapsed().as_secs_f64() * 1e9 / f64::from(CALLS))
}

pub fn run() -> Result<(), BoxError> {
    let runtime = runtime(1)?;
    print_header(&["Members", "ns a call with 10", "With 1,000", "Ratio"]);
    for (name, warm_tenths) in [("all warming", 0), ("half warm", 5), ("all warm", 10)] {
        let [mut few, mut many] = [pool(SIZES[0], warm_tenths)?, pool(SIZES[1], warm_tenths)?];
        let round =
            |_| runtime.block_on(async { Ok((time(&mut few).await?, time(&mut many).await?)) });
        let rounds = (0..ROUNDS).map(round).collect::<Result<Vec<_>, BoxError>>()?;
        let of = |read: fn(&(f64, f64)) -> f64| median(rounds.iter().map(read).collect());
        let (few, many, ratio) = (of(|it| it.0), of(|it| it.1), of(|it| it.1 / it.0));
        println!("| {name} | {few:.0} | {many:.0} | {ratio:.2} |");
    }
    Ok(())
}
