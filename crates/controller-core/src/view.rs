//! All that the watches have shown, for reading.

use crate::{inventory::Inventory, workloads::Workloads};

#[derive(Clone, Copy)]
pub struct View<'a> {
    pub inventory: &'a Inventory,
    pub workloads: &'a Workloads,
}
