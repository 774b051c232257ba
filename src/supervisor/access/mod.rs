//! Who is calling, and what they may do: identities, roles, tokens and sign-ins to the console.

mod caller;
pub mod rights;
mod sign_in;
mod tokens;

pub use caller::{Authorized, Caller};
pub use sign_in::SignIns;
pub use tokens::{NewToken, Tokens};
