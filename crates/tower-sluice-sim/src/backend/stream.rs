//! Responses that go on after their headers, and the slot that they hold meanwhile.

use std::{pin::pin, sync::Arc};

use futures_util::future::{Either, select};
use tokio::sync::{oneshot, watch};
use tower::BoxError;
use tower_sluice::{
    Outcome,
    concurrency::{Hold, Slot},
};

use super::{Backend, Overloaded, Progress, Request};
use crate::{engine, scenario::Headers};

/// A response, at its headers.
#[derive(Default)]
pub struct Reply {
    body: Option<Box<Body>>,
}

struct Body {
    progress: watch::Receiver<Progress>,
    result: oneshot::Receiver<Result<(), Overloaded>>,
    slot: Option<Slot>,
}

impl Backend {
    pub async fn call(self: Arc<Self>, request: Request) -> Result<Reply, Overloaded> {
        let Some(stream) = self.spec.stream else {
            return self.serve(request, |_| ()).await.map(|()| Reply::default());
        };
        let ((report, mut progress), (finish, result)) =
            (watch::channel(Progress::Arrived), oneshot::channel());
        engine::spawn(async move {
            let serving = pin!(self.serve(request, |it| _ = report.send(it)));
            let cancelled = pin!(report.closed());
            if let Either::Left((result, _)) = select(serving, cancelled).await {
                let _ = finish.send(result);
            }
        });
        let headers = match stream.headers {
            Headers::BeforeQueue => Progress::Accepted,
            Headers::AfterQueue => Progress::Started,
        };
        if progress.wait_for(|&it| it >= headers).await.is_err() {
            return result.await.unwrap_or(Ok(())).map(|()| Reply::default());
        }
        Ok(Reply { body: Some(Box::new(Body { progress, result, slot: None })) })
    }
}

impl Reply {
    pub async fn read_to_end(self) -> Result<(), BoxError> {
        let Some(body) = self.body else { return Ok(()) };
        let Body { mut progress, result, mut slot } = *body;
        if progress.wait_for(|&it| it >= Progress::FirstData).await.is_ok() {
            slot.iter_mut().for_each(Slot::first_data);
        }
        let result = result.await?;
        if let Some(slot) = slot {
            slot.finish(if result.is_ok() { Outcome::Success } else { Outcome::OVERLOAD });
        }
        Ok(result?)
    }
}

/// Keeps the slot until the stream ends, as `BodyHold::until_end` does for HTTP.
#[derive(Clone, Copy, Debug)]
pub struct UntilEnd;

impl Hold<Reply> for UntilEnd {
    type Response = Reply;

    fn hold(&self, mut reply: Reply, slot: Slot) -> Reply {
        if let Some(body) = &mut reply.body {
            body.slot = Some(slot);
        }
        reply
    }
}
