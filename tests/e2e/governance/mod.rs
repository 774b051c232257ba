//! Who may do what, and the record of it.

mod audit;
mod credentials;
mod identity;
mod one_day;
mod policy;
mod users;
mod verify;
