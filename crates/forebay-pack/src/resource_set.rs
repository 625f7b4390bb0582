//! Flux's resource set, R (RFC 20): which cores and GPUs each rank has, and on which host.

use std::collections::BTreeMap;

use forebay_hostlist::{Hostlist, Idset};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::Query;
use crate::error::{Error, Result};
use crate::json::without_bom;

#[derive(Deserialize)]
struct Document {
    execution: ResourceSet,
}

#[derive(Deserialize)]
pub struct ResourceSet {
    #[serde(rename = "R_lite")]
    entries: Vec<Entry>,
    #[serde(default)]
    nodelist: Vec<String>,
    #[serde(default)]
    properties: BTreeMap<String, String>,
}

#[derive(Deserialize)]
struct Entry {
    #[serde(default)]
    rank: String,
    #[serde(default)]
    children: Map<String, Value>,
}

impl ResourceSet {
    /// `None` if the text does not even claim to be a resource set.
    pub fn parse(json: &[u8]) -> Result<Option<Self>> {
        let parse = |_| serde_json::from_slice(without_bom(json)).map(|document: Document| document.execution);
        memchr::memmem::find(json, b"\"R_lite\"").map(parse).transpose().map_err(invalid)
    }

    /// The rank, host, resources and properties of what `query` names. A host with several ranks gives its first.
    pub fn select(&self, query: Query) -> Result<Option<Value>> {
        let sets = self.entries.iter().map(|entry| entry.rank.parse().map_err(invalid));
        let sets: Vec<Idset> = sets.collect::<Result<_>>()?;
        let hosts: Hostlist = self.nodelist.join(",").parse().map_err(invalid)?;

        // Hosts are listed in the order of the sorted ranks, whatever the order of the entries.
        let ranks = Idset::union(&sets);
        let place = match query {
            Query::Rank(rank) => ranks.position(rank),
            Query::Host(host) => hosts.position(host),
        };
        let Some(place) = place else { return Ok(None) };
        let (rank, host) = (ranks.get(place), hosts.get(place));

        // Fluxion leaves ranks out when it has none, and then a lone entry is every host's.
        let has_rank = |set: &Idset| rank.map_or(sets.len() == 1 && set.is_empty(), |rank| set.contains(rank));
        let children = sets.iter().position(has_rank).map(|index| &self.entries[index].children);
        let mut properties = Vec::new();
        for (name, set) in &self.properties {
            let set: Idset = set.parse().map_err(invalid)?;
            properties.extend(rank.is_some_and(|rank| set.contains(rank)).then_some(name));
        }
        Ok(Some(json!({"rank": rank, "hostname": host, "children": children, "properties": properties})))
    }

    /// A line for the hosts, then one for each entry and each property.
    pub fn describe(&self) -> String {
        let entry = |entry: &Entry| format!("  rank [{}] {}\n", entry.rank, json!(entry.children));
        let entries: String = self.entries.iter().map(entry).collect();
        let properties: String = self.properties.iter().map(|(name, set)| format!("  {name} [{set}]\n")).collect();
        format!("resources on {}\n{entries}{properties}", self.nodelist.join(","))
    }
}

fn invalid(error: impl std::fmt::Display) -> Error {
    Error::Unsuitable(format!("not a valid resource set: {error}"))
}
