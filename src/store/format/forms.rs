//! Macros that declare stored forms, and the forms of plain values.

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error as _};

use super::Stored;
use crate::model::{ConversationId, Digest, FunctionName, Id, Name, RequestId, Size, Timestamp, WorkspacePath};

/// Declares the form of a struct. `format N` makes it a record of its own, with a version. The fields after `without`
/// are not stored, and come back as their defaults.
macro_rules! stored_struct {
    (
        $name:ident $(, format $format:literal)? $(, without $unstored:ident)?
        { $($(#[$attribute:meta])* $field:ident: $kind:ty),+ $(,)? }
    ) => {
        const _: () = {
            #[derive(serde::Serialize, serde::Deserialize)]
            pub struct Form {
                $(#[serde(default)] format: super::forms::Format<$format>,)?
                $($(#[$attribute])* $field: <$kind as super::Stored>::Form,)+
            }

            impl super::Stored for $name {
                type Form = Form;

                fn to_form(&self) -> Form {
                    Form { $(format: super::forms::Format::<$format>,)? $($field: self.$field.to_form(),)+ }
                }

                fn from_form(form: Form) -> Self {
                    $(let super::forms::Format::<$format> = form.format;)?
                    Self { $($field: <$kind>::from_form(form.$field),)+ $($unstored: Default::default(),)? }
                }
            }
        };
    };
}

/// Declares the form of an enum, whose variants are written in the given case. A tuple variant names its one value.
/// `Variant = Unit` is one whose value is a unit struct, and which is stored by its name alone.
macro_rules! stored_enum {
    (
        $name:ident in $case:literal
        { $($variant:ident $(= $unit:ident)? $(($value:ident: $inner:ty))? $({ $($field:ident: $kind:ty),+ })?),+ $(,)? }
    ) => {
        const _: () = {
            #[derive(serde::Serialize, serde::Deserialize)]
            #[serde(rename_all = $case)]
            pub enum Form {
                $($variant $((<$inner as super::Stored>::Form))? $({ $($field: <$kind as super::Stored>::Form),+ })?,)+
            }

            impl super::Stored for $name {
                type Form = Form;

                fn to_form(&self) -> Form {
                    match self {
                        $(Self::$variant $(($unit))? $(($value))? $({ $($field),+ })? =>
                            Form::$variant $(($value.to_form()))? $({ $($field: $field.to_form()),+ })?,)+
                    }
                }

                fn from_form(form: Form) -> Self {
                    match form {
                        $(Form::$variant $(($value))? $({ $($field),+ })? =>
                            Self::$variant $(($unit))? $((<$inner>::from_form($value)))? $({ $($field: <$kind>::from_form($field)),+ })?,)+
                    }
                }
            }
        };
    };
}

/// Declares that a struct with one unnamed field is stored as that field.
macro_rules! stored_as_its_field {
    ($name:ident($inner:ty)) => {
        impl super::Stored for $name {
            type Form = <$inner as super::Stored>::Form;

            fn to_form(&self) -> Self::Form {
                self.0.to_form()
            }

            fn from_form(form: Self::Form) -> Self {
                Self(<$inner>::from_form(form))
            }
        }
    };
}

macro_rules! stored_as_they_are {
    ($($kind:ty),+) => {$(
        impl Stored for $kind {
            type Form = Self;

            fn to_form(&self) -> Self {
                self.clone()
            }

            fn from_form(form: Self) -> Self {
                form
            }
        }
    )+};
}

stored_as_they_are!(bool, u8, u16, u32, u64, usize, i32, f64, Duration, String, BTreeMap<String, String>);
// Each of these is one string or one number.
stored_as_they_are!(ConversationId, Digest, FunctionName, Id, Name, RequestId, Size, Timestamp, WorkspacePath);

impl<T: Stored> Stored for Option<T> {
    type Form = Option<T::Form>;

    fn to_form(&self) -> Self::Form {
        self.as_ref().map(T::to_form)
    }

    fn from_form(form: Self::Form) -> Self {
        form.map(T::from_form)
    }
}

impl<T: Stored> Stored for Vec<T> {
    type Form = Vec<T::Form>;

    fn to_form(&self) -> Self::Form {
        self.iter().map(T::to_form).collect()
    }

    fn from_form(form: Self::Form) -> Self {
        form.into_iter().map(T::from_form).collect()
    }
}

impl<T: Stored> Stored for [T; 2] {
    type Form = [T::Form; 2];

    fn to_form(&self) -> Self::Form {
        self.each_ref().map(T::to_form)
    }

    fn from_form(form: Self::Form) -> Self {
        form.map(T::from_form)
    }
}

impl<A: Stored, B: Stored> Stored for (A, B) {
    type Form = (A::Form, B::Form);

    fn to_form(&self) -> Self::Form {
        (self.0.to_form(), self.1.to_form())
    }

    fn from_form((first, second): Self::Form) -> Self {
        (A::from_form(first), B::from_form(second))
    }
}

/// The form of a type's default, for a field that older records lack.
pub fn default_of<T: Stored + Default>() -> T::Form {
    T::default().to_form()
}

/// A record's version. It is written as `NEWEST`, and read if it is no later. Format 1 may lack it.
#[derive(Default)]
pub struct Format<const NEWEST: u32>;

impl<const NEWEST: u32> Serialize for Format<NEWEST> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_u32(NEWEST)
    }
}

impl<'de, const NEWEST: u32> Deserialize<'de> for Format<NEWEST> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match u32::deserialize(deserializer)? {
            format if format <= NEWEST => Ok(Self),
            format => Err(D::Error::custom(format_args!("a newer sandboxd wrote it, in format {format}"))),
        }
    }
}
