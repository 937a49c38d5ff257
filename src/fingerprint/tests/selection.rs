use super::*;

/// Bodies are written with `'` for `"`.
#[track_caller]
fn assert_selects(covers: &[&str], excludes: &[&str], classes: &[&[&str]]) {
    let selection = Selection::new().covers(covers).unwrap().excludes(excludes).unwrap();
    let fingerprinter = Fingerprinter::new().selection(selection);
    assert_classes(classes, |body| {
        post(&fingerprinter, &[("content-type", JSON)], body.replace('\'', "\"")).unwrap()
    });
}

#[test]
fn only_what_is_covered_counts() {
    assert_selects(
        &["/a", "/o/b"],
        &[],
        &[
            &["{'a':1}", "{'z':{'y':{},'x':2},'a':1.0}", "{'a':1,'o':{'c':2}}", "{'a':1,'o':null}"],
            &["{'a':2}"],
            &["{'a':null}"],
            &["{'a':{}}"],
            &["{'a':{'x':1,'y':2}}", "{'b':0,'a':{'y':2,'x':1}}"],
            &["{'a':1,'o':{'b':2}}", "{'o':{'c':3,'b':2},'a':1}"],
            &["{'o':{'b':1}}", "{'o':{'b':1},'z':0}"],
            &["{'a':1,'a':2}", "{'a':1,'z':0,'a':2}"],
            &["{'a':2,'a':1}"],
        ],
    );
}

#[test]
fn a_narrower_pointer_takes_nothing_from_a_wider_one() {
    let classes: &[&[&str]] = &[&["{'o':{'a':1,'b':1}}"], &["{'o':{'a':1,'b':2}}"]];
    assert_selects(&["", "/o/a"], &[], classes);
    assert_selects(&["/o/a", "/o"], &[], classes);
}

#[test]
fn a_value_that_a_pointer_cannot_enter_counts_whole() {
    assert_selects(
        &["/a", "/o/b"],
        &[],
        &[
            &["{'a':1,'o':[1]}", "{'a':1,'o':[1],'z':0}"],
            &["{'a':1,'o':[2]}"],
            &["{'a':1,'o':'x'}"],
            &["{'o':'x'}"],
            &["{'o':'x','z':0}"],
        ],
    );
}

#[test]
fn a_body_with_nothing_covered_counts_whole() {
    assert_selects(
        &["/a"],
        &["/a/trace"],
        &[
            &["{'b':1,'c':2}", "{'c':2,'b':1}", "{'a':{'trace':1},'b':1,'c':2}"],
            &["{'b':2,'c':2}"],
            &["{'a':1}", "{'a':1,'b':2}"],
            &["{}"],
            &["[1]"],
            &["null"],
            &["{'a':1,'b':"],
            &["{'a':1,'b':x}"],
        ],
    );
}

#[test]
fn an_object_with_only_excluded_members_equals_an_absent_one() {
    assert_selects(
        &[],
        &["/o/meta/trace", "/o/meta/agent_*", "/at"],
        &[
            &[
                "{}",
                "{'at':1}",
                "{'o':{}}",
                "{'o':{'meta':{'trace':{'b':1},'agent_':2,'agent_x':3}}}",
            ],
            &[
                "{'o':{'x':1}}",
                "{'o':{'meta':{},'x':1}}",
                "{'o':{'x':1,'meta':{'trace':1,'trace':2}}}",
            ],
            &["{'o':{'meta':{'agent':1}}}", "{'o':{'meta':{'trace':1,'agent':1}}}"],
            &["{'o':{'meta':{'trace_id':1}}}"],
            &["{'o':{'meta':null}}"],
            &["{'o':{'meta':[]}}"],
            &["{'o':{'other':{}}}"],
            &["{'trace':1}"],
        ],
    );
}

#[test]
fn a_repeated_member_on_the_way_to_a_pointer_makes_the_whole_body_count() {
    assert_selects(
        &[],
        &["/o/trace", "/p/trace"],
        &[
            &["{'o':{'a':1}}", "{'o':{'a':1},'p':{'trace':1}}"],
            &["{'o':{'a':1},'o':{'trace':1}}"],
            &["{'o':{'a':1},'o':{'trace':2}}"],
        ],
    );
}

#[test]
fn elements_keep_their_places() {
    assert_selects(
        &["/1", "/2/a"],
        &[],
        &[
            &["[0,1]", "[{'b':1,'a':2},1,{'b':2},{'c':3}]"],
            &["[0,2]"],
            &["[0,1,{'a':1}]", "[9,1,{'b':0,'a':1},9]"],
            &["[0]"],
            &["[1]"],
        ],
    );
    assert_selects(
        &["/o"],
        &["/o/0", "/o/2/trace", "/o/1*"],
        &[
            &["{'o':[0,1]}", "{'o':[{'b':1,'a':2},1],'z':0}"],
            &["{'o':[0,2]}"],
            &["{'o':[0]}", "{'o':[1],'z':0}"],
            &["{'o':[]}"],
            &["{'o':[0,1,{'trace':1}]}", "{'o':[0,1,{}]}"],
        ],
    );
    assert_selects(
        &["/a", "/o/1"],
        &[],
        &[&["{'a':1}", "{'a':1,'o':[0]}"], &["{'a':1,'o':[0,0]}"]],
    );
}

#[test]
fn what_is_selected_hashes_as_a_body_with_only_that_in_it() {
    let selection = Selection::new().covers(["/b", "/a/x"]).unwrap().ignores(["/b"]).unwrap();
    let fingerprinter = Fingerprinter::new().selection(selection);
    let of = |content_type, body| post(&fingerprinter, &[("content-type", content_type)], body);
    let selected = of(JSON, r#"{"c":1,"b":2,"a":{"y":3,"x":4}}"#);
    assert_eq!(selected, Ok(typed(JSON, r#"{"a":{"x":4},"b":2}"#)));
    assert_eq!(of(FORM, "b=1&c=2"), Ok(typed(FORM, "b=1&c=2")));
}

#[test]
fn pointers_are_published_as_they_were_written() {
    assert_eq!(Selection::new().published(), [vec![""], vec![], vec![]]);
    let selection = Selection::new().covers(["/b"]).unwrap().covers(["/a~1"]).unwrap();
    let selection = selection.excludes(["/b/x*"]).unwrap().ignores(["/c*"]).unwrap();
    assert_eq!(
        Fingerprinter::new().selection(selection).get_selection().published(),
        [vec!["/b", "/a~1"], vec!["/b/x*"], vec!["/c*"]]
    );
}

#[test]
fn a_pointer_that_cannot_work_is_refused_with_its_cause() {
    let new = Selection::new;
    for (result, cause) in [
        (new().covers(["a.b"]), r#"the JSON pointer "a.b" does not start with a slash"#),
        (new().ignores(["a"]), "does not start with a slash"),
        (new().excludes(["/a~"]), "has a ~"),
        (new().covers(["/~2"]), "has a ~"),
        (new().covers(["/a*"]), "has a *"),
        (new().excludes(["/items/*/id"]), "has a *"),
        (new().excludes([""]), "the whole body"),
        (new().excludes(["/*"]), "the whole body"),
        (new().covers(["/a".repeat(129)]), "more than 128 steps"),
    ] {
        let message = result.unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}
