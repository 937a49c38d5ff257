use crate::example::Example;

#[tokio::test]
async fn it_acknowledges_redelivers_and_dead_letters_and_pays_each_invoice_once() {
    let output = Example::command("queue").output().await.unwrap();
    assert!(output.status.success());
    let output = String::from_utf8(output.stdout).unwrap();
    let expected = [
        "invoice-1: redeliver: the job failed with no effect",
        "  the bank pays 250 to grace",
        "invoice-2: acknowledge: new payout 1",
        "invoice-2: acknowledge: replayed payout 1",
        "invoice-2: dead-letter: This request did not run",
        "invoice-3: dead-letter: the job was refused: missing field `amount`",
        "  the bank pays 50000 to alan",
        "invoice-4: dead-letter: the job failed, and may have had its effect",
        "invoice-4: dead-letter: An attempt with this idempotency key may have had its effect",
        "  the bank pays 100 to ada",
        "invoice-1: acknowledge: new payout 3",
    ];
    assert_eq!(output.lines().count(), expected.len(), "{output}");
    for (line, start) in output.lines().zip(expected) {
        assert!(line.starts_with(start), "{line:?} should start with {start:?}");
    }
}
