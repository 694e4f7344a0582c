use std::any::Any;

/// Returns the message of a caught panic.
pub fn get_panic_message(payload: &Box<dyn Any + Send>) -> &str {
    let formatted = payload.downcast_ref::<String>().map(String::as_str);
    formatted.or_else(|| payload.downcast_ref::<&str>().copied()).unwrap_or("no message")
}
