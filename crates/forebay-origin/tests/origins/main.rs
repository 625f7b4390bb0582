//! Every origin against one contract, on real servers that the tests start on loopback.

mod bucket_writing;
mod buckets;
mod credentials;
mod directory;
mod directory_writing;
mod faults;
mod proxy;
mod reading;
mod servers;
mod store;
mod strict_gcs;
mod writing;

/// Runs each named function of a [`store::Store`] as a test on each named kind of store.
macro_rules! on_stores {
    ([$($store:ident),*] $tests:tt) => { $(crate::on_stores!($store $tests);)* };
    ($store:ident [$($test:ident),* $(,)?]) => {
        mod $store {
            $(
                #[tokio::test]
                async fn $test() {
                    super::$test(crate::store::Store::$store().await).await;
                }
            )*
        }
    };
}
pub(crate) use on_stores;
