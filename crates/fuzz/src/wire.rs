//! One random change to an encoded protobuf message, made without its schema.

use prost::encoding::{WireType, decode_key, decode_varint, encode_key, encode_varint};
use rand::RngExt;

use crate::mutate::{INTEGERS, LONGEST, Random, pick, text};

#[derive(Clone)]
enum Field {
    Integer(u64),
    Double(f64),
    /// Text, bytes or another message.
    Bytes(Vec<u8>),
}

pub(crate) fn mutate(random: &mut Random, message: &[u8]) -> Vec<u8> {
    let Some(mut fields) = decode(message).filter(|fields| !fields.is_empty()) else {
        return text(random, &String::from_utf8_lossy(message)).into();
    };
    let at = random.random_range(..fields.len());
    let (_, field) = &mut fields[at];
    match (random.random_range(0..16), field) {
        (0, _) => drop(fields.remove(at)),
        (1, _) if message.len() < LONGEST => fields.push(fields[at].clone()),
        // Reaches the fields that the samples leave out.
        (2, _) => {
            let integer = Field::Integer(pick(random, INTEGERS).cast_unsigned());
            fields.push((random.random_range(1..24), integer));
        }
        (3, _) => fields.push((random.random_range(1..24), Field::Bytes(Vec::new()))),
        (_, Field::Integer(old)) => *old = pick(random, INTEGERS).cast_unsigned(),
        (_, Field::Double(old)) => *old = pick(random, &[-1.0, 0.0, 1e308, f64::NAN]),
        (_, Field::Bytes(old)) => *old = mutate(random, old),
    }
    encode(&fields)
}

fn decode(mut message: &[u8]) -> Option<Vec<(u32, Field)>> {
    let mut fields = Vec::new();
    while !message.is_empty() {
        let (number, kind) = decode_key(&mut message).ok()?;
        let field = match kind {
            WireType::Varint => Field::Integer(decode_varint(&mut message).ok()?),
            WireType::SixtyFourBit => {
                Field::Double(f64::from_le_bytes(message.split_off(..8)?.try_into().ok()?))
            }
            WireType::LengthDelimited => {
                let length = usize::try_from(decode_varint(&mut message).ok()?).ok()?;
                Field::Bytes(message.split_off(..length)?.into())
            }
            _ => return None,
        };
        fields.push((number, field));
    }
    Some(fields)
}

fn encode(fields: &[(u32, Field)]) -> Vec<u8> {
    let mut message = Vec::new();
    for (number, field) in fields {
        match field {
            Field::Integer(integer) => {
                encode_key(*number, WireType::Varint, &mut message);
                encode_varint(*integer, &mut message);
            }
            Field::Double(double) => prost::encoding::double::encode(*number, double, &mut message),
            Field::Bytes(bytes) => prost::encoding::bytes::encode(*number, bytes, &mut message),
        }
    }
    message
}
