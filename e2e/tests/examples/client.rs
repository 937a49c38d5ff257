use crate::example::Example;

#[tokio::test]
async fn it_retries_a_lost_response_into_a_replay() {
    let output = Example::command("client").output().await.unwrap();
    assert!(output.status.success(), "{output:?}");
    assert_eq!(
        String::from_utf8(output.stdout).unwrap(),
        "server: charged, but the connection closes before the response\n\
         client: 201 Created ch_1\n\
         client: attempts: 2, replay: true\n\
         server: charges: 1\n"
    );
}
