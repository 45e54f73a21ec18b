//! The limiters and their stacks as middleware for `reqwest-middleware`.

use async_trait::async_trait;
use http::Extensions;
use reqwest::{Request, Response};
use reqwest_middleware::{Error, Middleware, Next, Result};

use crate::{
    AdaptiveConcurrencyLimitLayer, LeakyBucketLayer, LimitStackLayer,
    stack::{Backlog, Conclude, Reader, Stackable, admit},
};

macro_rules! middleware {
    ($layer:ident<$($param:ident),*>, $backlog:expr) => {
        /// Limits what a `ClientWithMiddleware` sends. Add it after any retry middleware, so that
        /// each attempt is limited. [`Rejected::find`](crate::Rejected::find) finds its refusals.
        #[async_trait]
        impl<$($param),*> Middleware for $layer<$($param),*>
        where
            Self: Reader<Request> + Send + Sync + 'static,
            <Self as Stackable>::Entries: Conclude<Response, Error, Response = Response> + Send,
        {
            async fn handle(
                &self,
                request: Request,
                extensions: &mut Extensions,
                next: Next<'_>,
            ) -> Result<Response> {
                let backlog: fn(&Self) -> Option<&Backlog> = $backlog;
                // With a context, the refusal is a source, which transparent wrappers don't hide.
                let entries = admit(self, backlog(self), &request).await.map_err(|rejected| {
                    let text = rejected.to_string();
                    anyhow::Error::new(rejected).context(text)
                })?;
                entries.conclude(next.run(request, extensions).await)
            }
        }
    };
}

middleware!(LeakyBucketLayer<M, C>, |_| None);
middleware!(AdaptiveConcurrencyLimitLayer<M, C, H>, |_| None);
middleware!(LimitStackLayer<A, B>, |stack| Some(&stack.backlog));
