pub(crate) mod sniff;
