//! Builds one answer to `/metrics`, in the Prometheus text format.

use std::{collections::BTreeMap, time::Duration};

use prometheus::{TextEncoder, core::Collector, process_collector::ProcessCollector, proto};
use proto::{Metric, MetricType};

use super::{Histogram, LabeledCounter};

type Labels<'a> = [(&'a str, &'a str)];

/// The metrics of one scrape. Each name gets the prefix `leasepool_`, and may be added many times with other labels.
#[derive(Default)]
pub struct Scrape {
    families: BTreeMap<&'static str, Family>,
}

/// A series takes ten times its text until it is encoded, so they are encoded in batches of this many.
const BATCH: usize = 64;

struct Family {
    batch: proto::MetricFamily,
    /// The text of each earlier batch. Only the first has the family's heading.
    encoded: Vec<prometheus::Result<Box<str>>>,
}

impl Family {
    fn encode_batch(&mut self) {
        let headings = if self.encoded.is_empty() { 0 } else { 2 };
        let text = TextEncoder::new().encode_to_string(std::slice::from_ref(&self.batch));
        // The encoder spells infinity as Rust does, and not as the format does.
        let tidy =
            |text: String| text.splitn(headings + 1, '\n').last().unwrap_or_default().replace(" inf\n", " +Inf\n");
        self.encoded.push(text.map(|text| tidy(text).into()));
        self.batch.mut_metric().clear();
    }
}

impl Scrape {
    pub fn gauge(&mut self, name: &'static str, help: &str, labels: &Labels, value: f64) {
        let mut gauge = proto::Gauge::default();
        gauge.set_value(value);
        self.add(name, help, MetricType::GAUGE, labels, Metric::from_gauge(gauge));
    }

    pub fn counter(&mut self, name: &'static str, help: &str, labels: &Labels, value: u64) {
        self.add_counter(name, help, labels, value as f64);
    }

    /// Adds a counter whose unit is seconds.
    pub fn seconds(&mut self, name: &'static str, help: &str, labels: &Labels, total: Duration) {
        self.add_counter(name, help, labels, total.as_secs_f64());
    }

    fn add_counter(&mut self, name: &'static str, help: &str, labels: &Labels, value: f64) {
        let (mut metric, mut counter) = (Metric::default(), proto::Counter::default());
        counter.set_value(value);
        metric.set_counter(counter);
        self.add(name, help, MetricType::COUNTER, labels, metric);
    }

    /// Adds a counter for each reason, with the reason as the value of the label `by`.
    pub fn counters(&mut self, name: &'static str, help: &str, labels: &Labels, by: &str, counts: &LabeledCounter) {
        for (reason, count) in counts.iter() {
            self.counter(name, help, &[labels, &[(by, reason)]].concat(), count);
        }
    }

    pub fn histogram(&mut self, name: &'static str, help: &str, labels: &Labels, observed: &Histogram) {
        let mut metric = Metric::default();
        metric.set_histogram(observed.to_proto());
        self.add(name, help, MetricType::HISTOGRAM, labels, metric);
    }

    fn add(&mut self, name: &'static str, help: &str, kind: MetricType, labels: &Labels, mut metric: Metric) {
        let pair = |(name, value): &(&str, &str)| {
            let mut pair = proto::LabelPair::default();
            pair.set_name((*name).to_owned());
            pair.set_value((*value).to_owned());
            pair
        };
        metric.set_label(labels.iter().map(pair).collect());
        let family = self.families.entry(name).or_insert_with(|| {
            let mut family = proto::MetricFamily::default();
            family.set_name(format!("leasepool_{name}"));
            family.set_help(help.to_owned());
            family.set_field_type(kind);
            Family { batch: family, encoded: Vec::new() }
        });
        if family.batch.get_metric().len() == BATCH {
            family.encode_batch();
        }
        family.batch.mut_metric().push(metric);
    }

    /// Adds the standard `process_*` metrics, and encodes everything. The text is in parts, since to join them would
    /// double it.
    pub fn into_text(self) -> prometheus::Result<Vec<String>> {
        let mut parts = Vec::new();
        for mut family in self.families.into_values() {
            family.encode_batch();
            parts.append(&mut family.encoded);
        }
        parts.push(TextEncoder::new().encode_to_string(&ProcessCollector::for_self().collect()).map(Box::from));
        parts.into_iter().map(|part| part.map(String::from)).collect()
    }
}
