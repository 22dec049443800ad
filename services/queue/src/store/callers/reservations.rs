//! Operators' reservations of nodes.

use prost::Message;
use sluice_model::NodeSelector;
use sluice_proto::{
    internal,
    v1::{NodeReservation, node_reservation::Expiration},
};
use sqlx::PgPool;

use super::{Result, audit::AuditRecord};
use crate::store::types::Timestamp;

pub(crate) struct NewReservation<'a> {
    pub(crate) name: &'a str,
    pub(crate) cluster: &'a str,
    pub(crate) selector: &'a NodeSelector,
    /// The selector in words.
    pub(crate) nodes: &'a str,
    pub(crate) starts_at: Timestamp,
    pub(crate) ends_at: Timestamp,
    /// Absent for maintenance.
    pub(crate) queue: Option<&'a str>,
    pub(crate) actor: &'a str,
    /// For the audit record.
    pub(crate) detail: &'a str,
}

/// Whether what a reservation names exists.
pub(crate) struct Known {
    pub(crate) cluster: bool,
    pub(crate) queue: bool,
}

struct Row {
    name: String,
    cluster: String,
    selector: Vec<u8>,
    nodes: String,
    starts_at: Timestamp,
    ends_at: Timestamp,
    queue: Option<String>,
    actor: String,
}

impl From<Row> for NodeReservation {
    fn from(row: Row) -> Self {
        let selector = internal::NodeSelector::decode(&*row.selector).unwrap_or_default();
        let tests = selector.terms.into_iter().flat_map(|term| term.name);
        let nodes: Vec<_> = tests.flat_map(|test| test.values).collect();
        Self {
            name: row.name,
            cluster: row.cluster,
            node_selector: if nodes.is_empty() {
                row.nodes
            } else {
                String::new()
            },
            nodes,
            start_time: row.starts_at.to_proto(),
            expiration: row.ends_at.to_proto().map(Expiration::EndTime),
            queue: row.queue.unwrap_or_default(),
            creator: row.actor,
        }
    }
}

pub(crate) struct Reservations(pub(super) PgPool);

impl Reservations {
    pub(crate) async fn known(&self, cluster: &str, queue: Option<&str>) -> Result<Known> {
        let query = sqlx::query_as!(
            Known,
            r#"select exists (select from sluice.clusters where name = $1) as "cluster!",
                      exists (select from sluice.queues where name = $2) as "queue!""#,
            cluster,
            queue,
        );
        Ok(query.fetch_one(&self.0).await?)
    }

    /// Absent if one that has not ended has its name.
    pub(crate) async fn create(&self, new: NewReservation<'_>) -> Result<Option<NodeReservation>> {
        let mut db = self.0.begin().await?;
        let ended = sqlx::query!("delete from sluice.reservations where ends_at <= now()");
        ended.execute(&mut *db).await?;
        let insert = sqlx::query_as!(
            Row,
            "insert into sluice.reservations (name, cluster, selector, nodes, starts_at, ends_at, queue, actor)
             values ($1, $2, $3, $4, $5, $6, $7, $8) on conflict do nothing
             returning name, cluster, selector, nodes, starts_at, ends_at, queue, actor",
            new.name,
            new.cluster,
            internal::NodeSelector::from(new.selector).encode_to_vec(),
            new.nodes,
            new.starts_at,
            new.ends_at,
            new.queue,
            new.actor,
        );
        let Some(row) = insert.fetch_optional(&mut *db).await? else {
            return Ok(None);
        };
        let record = AuditRecord {
            actor: new.actor,
            action: "reserve",
            job: None,
            target: new.name,
            detail: new.detail,
        };
        record.commit(db).await?;
        Ok(Some(row.into()))
    }

    /// Returns whether there was one.
    pub(crate) async fn delete(&self, name: &str, actor: &str) -> Result<bool> {
        let mut db = self.0.begin().await?;
        let delete = sqlx::query_scalar!(
            "delete from sluice.reservations where name = $1 returning nodes",
            name
        );
        let Some(nodes) = delete.fetch_optional(&mut *db).await? else {
            return Ok(false);
        };
        let record = AuditRecord {
            actor,
            action: "unreserve",
            job: None,
            target: name,
            detail: &nodes,
        };
        record.commit(db).await?;
        Ok(true)
    }

    pub(crate) async fn get(&self, name: &str) -> Result<Option<NodeReservation>> {
        Ok(self.read(Some(name), "", 1).await?.pop())
    }

    pub(crate) async fn list(&self, after: &str, most: i64) -> Result<Vec<NodeReservation>> {
        self.read(None, after, most).await
    }

    /// Leaves out those that have ended.
    async fn read(
        &self,
        only: Option<&str>,
        after: &str,
        most: i64,
    ) -> Result<Vec<NodeReservation>> {
        let query = sqlx::query_as!(
            Row,
            "select name, cluster, selector, nodes, starts_at, ends_at, queue, actor from sluice.reservations
             where name = coalesce($1, name) and name > $2 and ends_at > now() order by name limit $3",
            only,
            after,
            most,
        );
        Ok(query.map(Into::into).fetch_all(&self.0).await?)
    }
}
