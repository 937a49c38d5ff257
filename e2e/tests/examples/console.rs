use base64::{Engine as _, prelude::BASE64_STANDARD};
use tokio::time::timeout;

use super::Tour;
use crate::support::{Client, Edit, PATIENCE, post};

#[tokio::test]
async fn its_link_opens_the_console_and_another_password_does_not() {
    let mut tour = Tour::of("console");
    let link = loop {
        let line = timeout(PATIENCE, tour.lines.next_line()).await.unwrap().unwrap();
        if let Some(link) = line.expect("the example ended").strip_prefix("Open http://") {
            break link.to_owned();
        }
    };
    let (login, url) = link.split_once('@').unwrap();
    let (address, path) = url.split_at(url.find('/').unwrap());
    let open = |login: &str| {
        let credentials = format!("Basic {}", BASE64_STANDARD.encode(login));
        let request = post(path, "").by("GET").with("authorization", credentials);
        Client::http1(address.parse().unwrap()).send(request)
    };
    assert!(String::from_utf8_lossy(&open(login).await.body).contains("9 things need you"));
    let refusal = open("on-call:wrong").await;
    assert_eq!(refusal.status, 401);
    assert!(refusal.header("www-authenticate").unwrap().starts_with("Basic"));
}
