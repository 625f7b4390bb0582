//! One module for each verb.

pub mod adios;
pub mod config;
