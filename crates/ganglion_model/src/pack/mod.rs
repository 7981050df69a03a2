pub(crate) mod cluster_table;
