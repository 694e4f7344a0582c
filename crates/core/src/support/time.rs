//! Wall-clock timestamps: conversion between Kubernetes' and chrono's.

use chrono::{DateTime, TimeDelta, Utc};
use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};

/// Parses an RFC 3339 timestamp. One that is out of range, as a huge grace period produces, becomes the maximum.
pub fn parse(text: &str) -> DateTime<Utc> {
    text.parse().unwrap_or(DateTime::<Utc>::MAX_UTC)
}

pub fn saturating_add(time: DateTime<Utc>, delay: TimeDelta) -> DateTime<Utc> {
    time.checked_add_signed(delay).unwrap_or(DateTime::<Utc>::MAX_UTC)
}

/// Truncates to whole seconds, as the API server does.
pub fn to_kubernetes(time: DateTime<Utc>) -> Time {
    Time(Timestamp::from_second(time.timestamp()).unwrap_or_default())
}
