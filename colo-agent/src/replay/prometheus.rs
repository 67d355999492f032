//! The JSON of Prometheus range queries, streamed one series at a time.
//!
//! A file holds responses, their `data`, or bare series, one after another or in arrays.

use std::{fmt, io::Read};

use serde::{
    Deserialize,
    de::{
        DeserializeSeed, Deserializer, Error, IgnoredAny, MapAccess, SeqAccess, Unexpected, Visitor,
    },
};
use serde_json::error::Category;

use super::{
    Column,
    collect::{Collector, MAX_SAMPLES_OF_ONE},
    labels::Labels,
    quoted,
    samples::{ABSENT, Sample},
    source::Meter,
    time,
};

const RANGE_QUERY: &str = "ask /api/v1/query_range, with start, end and step=300";

pub(super) fn read(
    text: impl Read,
    column: Option<Column>,
    meter: &Meter,
    collector: &mut Collector,
) -> Result<(), String> {
    let mut reader = Reader { column, meter, collector, has_samples: false, refusal: None };
    let mut json = serde_json::Deserializer::from_reader(text);
    // `end` consumes only white space, and fails if anything follows.
    let outcome = loop {
        match (&mut reader).deserialize(&mut json).map(|()| json.end()) {
            Ok(Err(error)) if error.is_syntax() => {}
            Ok(ended) => break ended,
            Err(error) => break Err(error),
        }
    };
    match (reader.refusal, outcome) {
        (Some(why), _) => Err(why),
        (None, Ok(())) if reader.has_samples => Ok(()),
        (None, Ok(())) => Err(format!("it holds no samples; check the query, and {RANGE_QUERY}")),
        (None, Err(error)) => Err(match error.classify() {
            Category::Io => error.to_string(),
            Category::Eof => format!("the JSON is cut short ({error}); download it again"),
            Category::Syntax => format!("the JSON is malformed: {error}"),
            Category::Data => format!("not the answer to a range query: {error}; {RANGE_QUERY}"),
        }),
    }
}

struct Reader<'a, 'b> {
    column: Option<Column>,
    meter: &'a Meter,
    collector: &'a mut Collector<'b>,
    has_samples: bool,
    /// Why well-formed JSON was refused.
    refusal: Option<String>,
}

/// The keys of a response and of a series. They come in any order, so are judged at the end.
#[derive(Default)]
struct Object {
    status: Option<String>,
    error: Option<String>,
    labels: Option<Labels>,
    points: Option<Vec<Point>>,
}

impl Reader<'_, '_> {
    fn refuse<E: Error>(&mut self, why: String) -> E {
        self.refusal = Some(why);
        E::custom("refused")
    }

    fn object(&mut self, object: Object) -> Result<(), String> {
        let has_failed = |status: &String| !status.trim().eq_ignore_ascii_case("success");
        if let Some(cause) = object.error.or(object.status.filter(has_failed)) {
            return Err(format!(
                "the query failed with {}; mend it, and ask again",
                quoted(&cause)
            ));
        }
        match (object.labels, object.points) {
            (None, None) => Ok(()),
            (None, Some(_)) => Err("a series has no `metric`; keep the answer as it came".into()),
            (Some(labels), None) => {
                Err(format!("the series {} has no `values`; {RANGE_QUERY}", labels.show()))
            }
            (Some(labels), Some(points)) => self
                .series(&labels, &points)
                .map_err(|why| format!("the series {}: {why}", labels.show())),
        }
    }

    fn series(&mut self, labels: &Labels, points: &[Point]) -> Result<(), String> {
        let place = self.collector.series(labels.fingerprint())?;
        let column = labels.column(self.column)?;
        let workload = self.collector.workload(&labels.workload()?)?;
        for &Point(Number(time), Number(value)) in points {
            let time = time::unix(time).map_err(|why| format!("the time {time:?} {why}"))?;
            let mut values = [ABSENT; 4];
            if value.is_nan() {
                self.collector.blank(place);
            } else {
                values[column as usize] = column
                    .amount(value)
                    .map_err(|why| format!("{value:?} at {} {why}", time::show(time)))?;
            }
            self.collector.push(workload, &Sample { time, place, values })?;
            self.has_samples = true;
        }
        Ok(())
    }
}

impl<'de> DeserializeSeed<'de> for &mut Reader<'_, '_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, json: D) -> Result<(), D::Error> {
        json.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for &mut Reader<'_, '_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a series")
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        while items.next_element_seed(&mut *self)?.is_some() {}
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        let mut object = Object::default();
        while let Some(key) = map.next_key::<String>()? {
            match key.as_str() {
                "data" | "result" => map.next_value_seed(&mut *self)?,
                "status" => object.status = map.next_value()?,
                "error" => object.error = map.next_value()?,
                "metric" => object.labels = Some(map.next_value()?),
                "values" => object.points = Some(map.next_value_seed(Points(self.meter))?),
                "warnings" => {
                    for warning in map.next_value::<Option<Vec<String>>>()?.unwrap_or_default() {
                        self.collector.note(&format!("Prometheus warned: {}", quoted(&warning)));
                    }
                }
                _ => drop(map.next_value::<IgnoredAny>()?),
            }
        }
        self.object(object).map_err(|why| self.refuse(why))
    }
}

/// A time and a value.
#[derive(Deserialize)]
#[serde(expecting = "a time and a value")]
struct Point(Number, Number);

struct Points<'a>(&'a Meter);

impl<'de> DeserializeSeed<'de> for Points<'_> {
    type Value = Vec<Point>;

    fn deserialize<D: Deserializer<'de>>(self, json: D) -> Result<Vec<Point>, D::Error> {
        json.deserialize_seq(self)
    }
}

impl<'de> Visitor<'de> for Points<'_> {
    type Value = Vec<Point>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "a list of at most {MAX_SAMPLES_OF_ONE} samples")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Vec<Point>, A::Error> {
        let mut points = Vec::new();
        while let Some(point) = items.next_element()? {
            if points.len() == MAX_SAMPLES_OF_ONE {
                return Err(A::Error::invalid_length(points.len() + 1, &self));
            }
            points.push(point);
            self.0.next_item();
        }
        Ok(points)
    }
}

/// Prometheus quotes values, and tools that rewrite its answers may not. `null` is NaN.
#[derive(Clone, Copy)]
struct Number(f64);

impl<'de> Deserialize<'de> for Number {
    fn deserialize<D: Deserializer<'de>>(json: D) -> Result<Self, D::Error> {
        json.deserialize_any(NumberVisitor).map(Self)
    }
}

struct NumberVisitor;

impl Visitor<'_> for NumberVisitor {
    type Value = f64;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a number")
    }

    fn visit_unit<E>(self) -> Result<f64, E> {
        Ok(f64::NAN)
    }

    fn visit_u64<E>(self, number: u64) -> Result<f64, E> {
        Ok(number as f64)
    }

    fn visit_i64<E>(self, number: i64) -> Result<f64, E> {
        Ok(number as f64)
    }

    fn visit_f64<E>(self, number: f64) -> Result<f64, E> {
        Ok(number)
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<f64, E> {
        text.trim().parse().map_err(|_| E::invalid_value(Unexpected::Other(&quoted(text)), &self))
    }
}
